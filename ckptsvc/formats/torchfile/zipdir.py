"""Finding the members of the uncompressed zip that `torch.save` writes.

zipfile would read the same directory several times slower, through a file object, and still not tell where a member's
data begins.
"""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ... import limits
from ...errors import Unsupported
from ...storage import File, Reader, damaged

SIGNATURE = b"PK\x03\x04"
_END = struct.Struct("<4s6xHLL2x")
_END64_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28xQQQ")
_ENTRY = struct.Struct("<4s6xH4xLLLHHH8xL")
_LOCAL = struct.Struct("<4s22xHH")
_IN_ZIP64 = 0xFFFFFFFF
_LONGEST_USUAL_ENTRY = 1024


class Member(NamedTuple):
    name: bytes
    header_offset: int
    size: int
    crc: int  # 0 where the writer computed none


class ZipDirectory:
    def __init__(self, file: File, reader: Reader, only_first: bool = False) -> None:
        """With `only_first` it has just the first member, which torch makes the pickle."""
        self._file = file
        self._reader = reader
        try:
            count, offset, size = self._locate()
            if only_first:
                count, size = min(count, 1), min(size, _LONGEST_USUAL_ENTRY)
            self._members = self._parse(count, reader.read(file, offset, size))
        except struct.error:
            raise damaged(file, "has a corrupt zip directory") from None
        pickles = [name for name in self._members if name.endswith(b"/data.pkl") and name.count(b"/") == 1]
        if len(pickles) != 1:
            raise damaged(file, "is a zip file, but not a complete one from torch.save: it has no data.pkl")
        self._folder = pickles[0][: -len(b"data.pkl")]
        self._starts = sorted(member.header_offset for member in self.members)

    @property
    def members(self) -> Iterable[Member]:
        return self._members.values()

    @property
    def saved_as(self) -> str:
        """The file's name without its extension when it was written, or 'archive'."""
        return self._folder[:-1].decode(errors="replace")

    @property
    def fingerprint(self) -> list[tuple[int, int]]:
        return [(member.size, member.crc) for name, member in self._members.items() if b"/data/" in name]

    def member(self, name: str) -> Member | None:
        return self._members.get(self._folder + name.encode(errors="replace"))

    def data_offset(self, member: Member) -> int:
        """Only the local header knows, because torch pads it to align the data."""
        header = self._reader.read(self._file, member.header_offset, _LOCAL.size + len(member.name))
        signature, name_length, extra_length = _LOCAL.unpack_from(header)
        if signature != SIGNATURE or name_length != len(member.name) or header[_LOCAL.size :] != member.name:
            raise damaged(self._file, f"is corrupt: the zip header at byte {member.header_offset:,} is wrong")
        offset: int = member.header_offset + len(header) + extra_length
        if offset + member.size > self._file.size:
            raise damaged(self._file, "is cut short: a zip member goes on past its end", "file_cut")
        following = bisect_right(self._starts, member.header_offset)
        if following < len(self._starts) and offset + member.size > self._starts[following]:
            raise damaged(self._file, f"is corrupt: the zip member at byte {member.header_offset:,} overlaps the next")
        return offset

    def read(self, member: Member) -> bytes:
        data = self._reader.read(self._file, self.data_offset(member), member.size)
        if member.crc and crc32(data) != member.crc:
            name = member.name[len(self._folder) :].decode(errors="replace")
            raise damaged(self._file, f"is corrupt: its member {name} fails its checksum", "checksum_mismatch")
        return data

    def _locate(self) -> tuple[int, int, int]:
        """The directory's number of entries, its offset and its size."""
        file = self._file
        for tail_size in (256, 66_000):  # the second allows for the longest zip comment
            tail = self._reader.read(file, max(0, file.size - tail_size), min(file.size, tail_size))
            if (end := tail.rfind(b"PK\x05\x06", 0, len(tail) - _END.size + 4)) >= _END64_LOCATOR.size:
                break
        else:
            raise damaged(file, f"is cut short: it ends at byte {file.size:,}, without its zip directory", "file_cut")
        _, count, size, offset = _END.unpack_from(tail, end)
        signature, end64 = _END64_LOCATOR.unpack_from(tail, end - _END64_LOCATOR.size)
        if signature == b"PK\x06\x07":
            signature, count, size, offset = _END64.unpack(self._reader.read(file, end64, _END64.size))
            if signature != b"PK\x06\x06":
                raise struct.error
        if max(count * _ENTRY.size, size) > file.size:
            raise struct.error
        if count > limits.TENSORS_IN_A_FILE:
            raise limits.exceeded(file, "zip members", limits.TENSORS_IN_A_FILE)
        if size > limits.ZIP_DIRECTORY_BYTES:
            raise limits.exceeded(file, "bytes of zip directory", limits.ZIP_DIRECTORY_BYTES)
        return count, offset, size

    def _parse(self, count: int, directory: bytes) -> dict[bytes, Member]:
        members = {}
        at = 0
        for _ in range(count):
            signature, method, crc, packed, size, name_length, extra, comment, offset = _ENTRY.unpack_from(
                directory, at
            )
            at += _ENTRY.size + name_length
            name = directory[at - name_length : at]
            if signature != b"PK\x01\x02" or name in members:
                raise struct.error
            if _IN_ZIP64 in (size, packed, offset):
                size, packed, offset = _widen(directory[at : at + extra], (size, packed, offset))
            if method:
                raise Unsupported(
                    f"{self._file} is a compressed zip, which torch.save never writes. Use the original file, or pack "
                    "it again without compression (`zip -0`).",
                    file=self._file.path,
                    rank=self._file.rank,
                )
            if size != packed:
                raise struct.error
            members[name] = Member(name, offset, size, crc)
            at += extra + comment
        return members


def _widen(extra: bytes, fields: tuple[int, ...]) -> list[int]:
    """The zip64 extra field holds, in order, just those fields that did not fit in 32 bits."""
    at = 0
    while (header := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + header[1]
    wide = iter(struct.unpack_from(f"<{fields.count(_IN_ZIP64)}Q", extra, at + 4))
    return [next(wide) if value == _IN_ZIP64 else value for value in fields]
