"""Targets that hand raw bytes to one parser, and where there is an independent one, compare the two."""

import contextlib
import io
import json
import pickle
import pickletools
import re
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors

from ckptsvc import CkptsvcError, Unsupported
from ckptsvc.formats.dcp.metadata import read_metadata
from ckptsvc.formats.native.manifest import read_manifest
from ckptsvc.formats.safetensors.header import read_header
from ckptsvc.formats.torchfile import Opaque, TorchFiles
from ckptsvc.formats.torchfile.items import ItemReader
from ckptsvc.formats.torchfile.unpickle import Truncated, unpickle
from ckptsvc.formats.torchfile.values import builders
from ckptsvc.formats.torchfile.zipdir import ZipDirectory
from ckptsvc.service import ranges
from ckptsvc.storage import File, Reader, damaged

from .checkpoints import FIXTURES
from .encodings import SOMEWHERE, with_header, zipped


@dataclass
class Parser:
    parse: Callable
    seeds: Callable
    unwatched = ()

    def sample(self, rng):
        """A seed with a few bytes changed, mostly near its ends, where the structure is."""
        data = bytearray(rng.choice(self.seeds()))
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = rng.choice([1, -1]) * rng.randrange(min(len(data) + 1, rng.choice([64, 1500, 1 << 20])))
            new = rng.choice([rng.randbytes(1), rng.randbytes(1), b"", b"\xff" * 4, rng.choices(data or b"0", k=1)])
            data[at : at + max(1, len(new))] = new
        return bytes(data)

    def __call__(self, data):
        """Whether it was accepted. Any error but our own comes out."""
        try:
            return self.parse(data) is not False
        except CkptsvcError:
            return False


class _InMemory(Reader):
    def __init__(self, data):
        self._data = data

    def read_into(self, file, offset, buffer):
        if offset < 0 or offset + len(buffer) > file.size:
            raise damaged(file, "is cut short")
        buffer[:] = self._data[offset : offset + len(buffer)]


def _as_file(data):
    return File("fuzzed", len(data), 0, 0), _InMemory(data)


def fixtures(*patterns):
    return [path.read_bytes() for pattern in patterns for path in sorted(FIXTURES.glob(pattern))]


def torch_file(data):
    file, reader = _as_file(data)
    source = TorchFiles(reader).open(file)
    json.dumps(source.plain(source.root), allow_nan=False, ensure_ascii=False).encode()


def torch_pickle(data):
    torch_file(zipped({"a/data.pkl": data, "a/data/0": bytes(4)}))


def torch_pickle_seeds():
    files = fixtures("checkpoints/z[23]-client-state/checkpoint/*/*_00_model_*", "checkpoints/z3-fp32/*/*/*rank_0_*")
    archives = [zipfile.ZipFile(io.BytesIO(data)) for data in files]
    return [archive.read(name) for archive in archives for name in archive.namelist() if name.endswith("data.pkl")]


_PLAIN = re.compile(
    r"PROTO|FRAME|STOP|MARK|NONE|NEW(TRUE|FALSE)|BININT[12]?|LONG[14]|BINFLOAT|(SHORT_)?BIN(UNICODE|BYTES)8?"
    r"|EMPTY_(LIST|DICT|TUPLE)|TUPLE[123]?|APPENDS?|SETITEMS?|MEMOIZE|(LONG_)?BINGET"
)


def plain_pickle(data):
    """Python itself reads what pickletools has found to hold nothing but plain values, and must find the same."""
    try:
        ours, _ = unpickle(data, 0, {}, SOMEWHERE)
    except Truncated:
        raise damaged(SOMEWHERE, "is cut short") from None
    with contextlib.suppress(ValueError, TypeError, AttributeError, IndexError, OverflowError, pickle.UnpicklingError):
        if all(_PLAIN.fullmatch(operation.name) for operation, _, _ in pickletools.genops(data)):
            assert _has_stand_in(ours) or repr(ours) == repr(pickle.loads(data))


def state_dict_items(data):
    """The shortcut for large state dicts finds the same as the interpreter alone, wherever that accepts the bytes."""
    try:
        quick, _ = unpickle(data, 0, builders({}), SOMEWHERE, shortcut=ItemReader())
        plain, _ = unpickle(data, 0, builders({}), SOMEWHERE)
    except Truncated:
        raise damaged(SOMEWHERE, "is cut short") from None
    assert _has_stand_in(plain) or repr(quick) == repr(plain)


def state_dict_seeds():
    """Written by torch.save. Its first dicts fill the memo's one-byte numbers, and the shortcut reads the others."""
    return [(Path(__file__).parent / "state-dict.pkl").read_bytes()]


def _has_stand_in(value):
    items = [*value, *value.values()] if type(value) is dict else value if type(value) in (list, tuple) else ()
    return type(value) is Opaque or any(map(_has_stand_in, items))


def plain_pickle_seeds():
    shared = ["é", 1.5]
    value = {
        "a": [None, True, 0, 300, -1, 2**70, (), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), b"b"],
        7: shared,
        (1,): shared,
    }
    return [pickle.dumps(value, protocol) for protocol in (2, 4, 5)]


def zip_directory(data):
    """A member that we read is the one whose checksum zipfile finds."""
    directory = ZipDirectory(*_as_file(data))
    member = directory.member("data.pkl")
    found = directory.read(member)
    with contextlib.suppress(zipfile.BadZipFile, KeyError, NotImplementedError, ValueError):
        assert zipfile.ZipFile(io.BytesIO(data)).getinfo(member.name.decode()).CRC in (0, zlib.crc32(found))
    torch_file(data)


def safetensors_header(data):
    """We and the safetensors package accept the same files, and find the same tensors in them."""
    try:
        theirs = {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in safetensors.deserialize(data)}
    except safetensors.SafetensorError:
        theirs = None
    try:
        tensors = read_header(*_as_file(data)).tensors
    except CkptsvcError as error:
        if theirs is None or isinstance(error, Unsupported) or "two values" in str(error):
            raise
        raise AssertionError("the package reads this file") from error
    assert theirs == {
        name: (t.dtype.name, t.shape, data[t.layout.offset :][: t.numel * t.dtype.size]) for name, t in tensors.items()
    }


def safetensors_seeds():
    small = b'{"__metadata__":{"k":"v"},"a":{"dtype":"F16","shape":[2,1],"data_offsets":[0,4]},'
    small += b'"\\u00e9":{"dtype":"U8","shape":[0],"data_offsets":[4,4]}}  '
    return [with_header(small, b"data"), *fixtures("formats/export-1/folder/model-00002-*")]


def manifest(data):
    read_manifest(*_as_file(data))


def dcp_metadata(data):
    read_metadata(*_as_file(data))


def http_range(data):
    """The first byte is the file's size, and the lines after it are the values of these headers."""
    size, lines = int.from_bytes(data[:1], "little"), data[1:].decode("latin-1").split("\n")
    headers = dict(zip(("range", "if-range", "if-none-match", "if-match"), lines, strict=False))
    status, start, stop = ranges.answer(headers, '"tag"', size)
    if status == 206:
        first, last = (bound.lstrip("0")[:9] or bound[:1] for bound in headers["range"][6:].strip(" \t,").split("-"))
        wanted = range(size)[int(first) : int(last or size) + 1] if first else range(size)[-int(last) :]
        assert range(start, stop) == wanted != range(0)
    else:
        assert (status, start, stop) in {(200, 0, size), (304, 0, 0), (412, 0, 0), (416, 0, 0)}
    return status == 206


def http_range_seeds():
    return [b"dbytes=0-9", b"dbytes=-5", b'dbytes=90-\n"tag"', b'dbytes=1-2,4-5\n"tag"\nW/"old"\n"a", "tag"']
