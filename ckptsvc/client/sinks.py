"""Where a download goes. A sink remembers which version its bytes are from, so that the download can go on."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from typing import TYPE_CHECKING, Any, Protocol

from ..catalog import DType
from ..errors import OutputError

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Sink(Protocol):
    etag: str
    size: int

    def restart(self, size: int, etag: str) -> None:
        """Keep the first `size` bytes."""

    def write(self, block: bytes) -> None: ...


class MemorySink:
    def __init__(self) -> None:
        self.etag, self.size = "", 0
        self._data = bytearray()

    def restart(self, size: int, etag: str) -> None:
        del self._data[size:]
        self.etag, self.size = etag, size

    def write(self, block: bytes) -> None:
        self._data += block
        self.size += len(block)

    def as_safetensors(self) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
        """The tensors, as views of the one buffer, and the metadata."""
        import ml_dtypes
        import numpy as np

        data = memoryview(self._data)
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(bytes(data[8:start]))
        metadata = header.pop("__metadata__", {})
        arrays = {}
        for name, entry in header.items():
            first, last = entry["data_offsets"]
            dtype = DType[entry["dtype"]]
            flat = np.frombuffer(
                data[start + first : start + last], getattr(ml_dtypes, dtype.full_name, dtype.full_name)
            )
            flat = flat.astype(dtype.widened.full_name, copy=False)  # the server does not widen quantized tensors
            arrays[name] = flat.reshape(entry["shape"])
        return arrays, metadata


class FileSink:
    """Fills PATH.part, and keeps the ETag in PATH.part.etag."""

    def __init__(self, path: str) -> None:
        self._path, self._part, self._etag_path = path, f"{path}.part", f"{path}.part.etag"
        self.etag, self.size = "", 0

    def __enter__(self) -> FileSink:
        try:
            os.makedirs(os.path.dirname(self._path) or ".", exist_ok=True)
            self._file = open(self._part, "ab")
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise OutputError(f"Another download is writing {self._part}. Wait for it.", "output_exists") from None
        except OSError:  # a file system without locks still gets its file
            pass
        with contextlib.suppress(OSError, ValueError), open(self._etag_path, encoding="ascii") as file:
            self.etag, self.size = file.read(), self._file.tell()
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        with contextlib.suppress(OSError), self._file:
            if error is not None and os.path.getsize(self._part) == self.size == 0:
                os.unlink(self._part)
                os.unlink(self._etag_path)
        if isinstance(error, OSError):
            raise self._unwritable(error) from None

    def restart(self, size: int, etag: str) -> None:
        self._file.truncate(size)  # first, so that old bytes are never held under a new ETag
        if etag != self.etag:
            os.fsync(self._file.fileno())
            with open(self._etag_path, "w", encoding="ascii") as file:
                file.write(etag)
        self.etag, self.size = etag, size

    def write(self, block: bytes) -> None:
        self._file.write(block)
        self.size += len(block)

    def publish(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        os.replace(self._part, self._path)
        os.unlink(self._etag_path)

    def _unwritable(self, error: OSError) -> OutputError:
        return OutputError(f"Cannot write {self._part}: {error.strerror}. Free some space, or choose another path.")
