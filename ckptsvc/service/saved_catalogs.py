"""Catalogs that were slow to open, kept in the server's data folder so that a restart does not open them again.

A file holds a digest of the step's state, a checksum, and the catalog as JSON. One that does not load is ignored.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

from .._version import __version__
from ..catalog import Catalog
from ..formats import Source, Step
from ..formats.run_files import TRAINER_STATE
from ..storage import Store
from . import catalog_json

_WORTH_SAVING_SECONDS = 1.0
_MOST_BYTES = 2 << 30
_DIGEST_BYTES = hashlib.sha256().digest_size
logger = logging.getLogger("ckptsvc")


class SavedCatalogs:
    def __init__(self, folder: str, store: Store) -> None:
        self._folder, self._store = Path(folder), store
        self._writing = threading.Lock()

    def open(self, step: Step, options: object, read: Callable[[], Source]) -> Source:
        """The saved catalog if no file of the step has changed, or else what `read` gives with these `options`."""
        if not step.format.sharded:
            return read()
        path, version = self._folder / _digest((step.path, options)).hex(), self._version(step)
        if (catalog := self._load(path, version)) is not None:
            return Source(catalog, "as given", tuple(step.asset_dirs(self._store)))
        began = time.monotonic()
        source = read()
        if time.monotonic() - began >= _WORTH_SAVING_SECONDS:
            arguments = (path, version, source.catalog)
            threading.Thread(target=self._save, args=arguments, name="save catalog", daemon=True).start()
        return source

    def _version(self, step: Step) -> bytes:
        store = self._store
        folders = step.format.folders(store, step.path) or [step.path]
        trainer_state = os.path.join(os.path.dirname(step.path), TRAINER_STATE)  # may give a DCP its step
        states = [store.state(folder, nested=True) for folder in folders]
        return _digest((_code_version(), states, store.allows(trainer_state) and store.state(trainer_state)))

    def _load(self, path: Path, version: bytes) -> Catalog | None:
        try:
            with path.open("rb") as file:
                if file.read(_DIGEST_BYTES) != version:
                    return None
                checksum, data = file.read(_DIGEST_BYTES), file.read()
            if hashlib.sha256(data).digest() != checksum:
                raise ValueError("it fails its checksum")
            catalog = catalog_json.decode(io.BytesIO(data))
            # This also confines them to the roots, and covers the files outside the step's folder.
            files = [*catalog.files, *catalog.consulted]
            if self._store.files([(file.path, file.rank) for file in files]) != files:
                return None
            path.touch()
            return catalog
        except FileNotFoundError:
            return None
        except Exception as error:
            logger.warning("Ignoring the saved catalog %a: %a", str(path), str(error))
            return None

    def _save(self, path: Path, version: bytes, catalog: Catalog) -> None:
        with self._writing:
            try:
                catalog_json.encode(catalog, (data := io.BytesIO()).write)
                self._folder.mkdir(mode=0o700, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                    file.writelines((version, hashlib.sha256(data.getbuffer()).digest(), data.getbuffer()))
                os.replace(file.name, path)
            except Exception as error:
                logger.warning("Could not save the catalog of %a: %a", catalog.path, error)
            with contextlib.suppress(OSError):
                self._remove_oldest()

    def _remove_oldest(self) -> None:
        statuses = {path: path.stat() for path in self._folder.iterdir()}
        total = 0
        for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
            total += statuses[path].st_size
            if total > _MOST_BYTES:
                path.unlink()


def _digest(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()


@cache
def _code_version() -> bytes:
    """Another release, or an edited reader, may give another catalog."""
    package = Path(__file__).parent.parent
    sources = sorted(
        path for part in ("catalog", "formats", "service", "storage") for path in (package / part).rglob("*.py")
    )
    return _digest((__version__, [hashlib.sha256(path.read_bytes()).digest() for path in sources]))
