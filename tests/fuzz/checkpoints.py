"""Targets that change values inside a real checkpoint, write it again with right checksums, and use all of it."""

import contextlib
import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

from safetensors import safe_open

import ckptsvc
from ckptsvc.documents import fields_of
from ckptsvc.formats import open_source, read_extras
from ckptsvc.storage import Store

from .encodings import decoded
from .mutations import Choices, mutated

FIXTURES = Path(__file__).parent.parent / "fixtures"
_DOCUMENTS = (".pt", ".ckpt", ".bin", ".metadata", ".safetensors", "index.json", "optimizer.json", "zero-manifest.json")
_READ = 3  # parameters, since a conversion reads them all anyway


class Checkpoints:
    # The raw targets cover these, and tracing them would take most of the time here.
    unwatched = tuple(f"ckptsvc.formats.torchfile.{name}" for name in ("inert", "unpickle", "values", "zipdir"))

    def __init__(self, *patterns):
        self._sources = [path for pattern in patterns for path in sorted(FIXTURES.glob(pattern))]

    def seeds(self):
        return [
            number.to_bytes(2, "little") + bytes(range(number, number + 96)) for number in range(len(self._sources))
        ]

    def sample(self, rng):
        return rng.randbytes(128)

    def __call__(self, data):
        choices = Choices(data)
        source = choices.among(self._sources)
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, source.name)
            (shutil.copytree if source.is_dir() else shutil.copy)(source, copy)
            files = sorted(
                path for path in Path(scratch).rglob("*") if path.name.endswith(_DOCUMENTS) and path.is_file()
            )
            chosen = choices.among([path for path in files if not path.name.startswith("rank-")])
            # Ranks are compared with each other, so most changes get far only if all ranks have them.
            alike = [path for path in files if _family(path) == _family(chosen)]
            count, further = choices.among([1, 1, 1, 2, 3]), choices.among(_FURTHER_USES)
            for path in alike if choices.below(3) else [chosen]:
                _mutate(path, Choices(data[10:]), count)
            return use(copy, Path(scratch), further)


def _family(path):
    return path.parent, path.name.translate(dict.fromkeys(b"0123456789"))


def _mutate(path, choices, count):
    tree, encode = decoded(path.name, path.read_bytes())
    for _ in range(count):
        tree = mutated(tree, choices, is_json=path.suffix in (".json", ".safetensors"))
    with contextlib.suppress(RecursionError):  # a tuple or an argument that holds itself has no pickle
        path.write_bytes(encode(tree))


def use(path, scratch, further):
    """Whether it converted. Any error but our own comes out."""
    with _refusable():
        _require_json(ckptsvc.verify(path))
    with _refusable():
        checkpoint = ckptsvc.open(path)
        _require_json([checkpoint.summary(), checkpoint.parameters(), [*map(checkpoint.describe, checkpoint)]])
        for name in [*checkpoint][:_READ]:
            with _refusable():
                checkpoint.state(name)
        with _refusable():
            further(path, scratch)
        optimizer = checkpoint.summary().optimizer_problem is None and bool(checkpoint.summary().groups)
        report = ckptsvc.convert(path, scratch / "out", optimizer=optimizer, allow_missing=True, fsync=False)
        _require_json(report)
        for file in (scratch / "out").glob("*.safetensors"):
            safe_open(file, "numpy")
        return True
    return False


_FURTHER_USES = (
    lambda path, _: read_extras(Store(), open_source(Store(), str(path)).catalog),
    lambda path, _: _require_json(ckptsvc.stats(path)),
    lambda path, scratch: ckptsvc.reshard(path, scratch / "resharded", world_size=2, fsync=False),
)


@contextlib.contextmanager
def _refusable():
    try:
        yield
    except ckptsvc.CkptsvcError as error:
        _require_readable(str(error))


def _require_readable(message):
    assert len(message.encode()) < 20_000


def _require_json(value):
    """As strictly as the service needs it."""
    json.dumps(value, default=_plainer, allow_nan=False, ensure_ascii=False).encode()


def _plainer(value):
    return fields_of(value) if dataclasses.is_dataclass(value) else list(value)
