"""How CPU ranks send flat tensors to each other: over gloo's sockets or, on one machine, through shared memory."""

import mmap
import os
import secrets
import select
import struct
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_FLAG_BYTES = 64  # before a slot's data, which stays aligned like torch's own tensors
_MOST_RANKS = 64  # each peer takes five file descriptors, and a process often may have only 1,024
_NOTICE = struct.Struct("qqq")


class Exchange(NamedTuple):
    peer: int
    outgoing: Tensor
    incoming: Tensor
    """Has the size of what the peer sends, and may be filled with it."""


Received = AbstractContextManager[list[Tensor]]
"""Entering it waits for the exchanges, and gives what each one received. Those tensors are valid inside the block."""


def over_sockets(group: Any, exchanges: Sequence[Exchange], tag: int) -> Received:
    """Start the exchanges.

    Sends are posted first. A send may hold a lock on the socket, and gloo's thread spins on that lock if data
    arrives meanwhile. No data arrives before its receive is posted, so this order avoids the spinning.
    """
    sends: list[Any] = [
        dist.isend(data, group=group, group_dst=peer, tag=tag) for peer, data, _ in exchanges if data.numel()
    ]
    receives: list[Any] = [
        dist.irecv(data, group=group, group_src=peer, tag=tag) for peer, _, data in exchanges if data.numel()
    ]

    @contextmanager
    def received() -> Iterator[list[Tensor]]:
        for transfer in receives + sends:
            transfer.wait()
        yield [exchange.incoming for exchange in exchanges]

    return received()


class _MappedFile:
    """A file in memory that only grows. It has no name on any file system, so a killed process leaves nothing."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapped: mmap.mmap | bytearray = bytearray()
        weakref.finalize(self, os.close, descriptor)

    def up_to(self, end: int) -> mmap.mmap | bytearray:
        if end > len(self._mapped):
            self._mapped = mmap.mmap(self.descriptor, 0)
        return self._mapped

    def data_of(self, slot: int, numel: int, dtype: torch.dtype) -> Tensor:
        start = slot + _FLAG_BYTES
        return torch.frombuffer(self.up_to(start + numel * dtype.itemsize), dtype=dtype, count=numel, offset=start)

    def is_in_use(self, slot: int) -> bool:
        return bool(self.up_to(slot + 1)[slot])

    def set_in_use(self, slot: int, in_use: bool) -> None:
        self.up_to(slot + 1)[slot] = in_use


class _Peer:
    """Another rank's file, and a pipe in each direction. The pipes carry *notices*: a tag, a slot and its size."""

    def __init__(self, file: _MappedFile, inbox: int, outbox: tuple[int, int], timeout: float) -> None:
        self.file = file
        self._inbox, self._outbox, self._timeout = inbox, outbox[1], timeout
        self._arrived: dict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self._expected: dict[int, deque[list[tuple[int, int]]]] = defaultdict(deque)
        for descriptor in (inbox, *outbox):
            weakref.finalize(self, os.close, descriptor)

    def notify(self, tag: int, slot: int, numel: int) -> None:
        os.write(self._outbox, _NOTICE.pack(tag, slot, numel))

    def expect(self, tag: int) -> Callable[[], tuple[int, int]]:
        """Returns a function that waits for the slot and size. Notices of one tag match these calls in order."""
        notice: list[tuple[int, int]] = []
        self._expected[tag].append(notice)

        def wait() -> tuple[int, int]:
            while not notice:
                if self._arrived[tag]:
                    self._expected[tag].popleft().append(self._arrived[tag].popleft())
                else:
                    self._read_notice()
            return notice[0]

        return wait

    def _read_notice(self) -> None:
        poll = select.poll()
        poll.register(self._inbox, select.POLLIN)
        if not poll.poll(min(1000 * self._timeout, 2**31 - 1)):
            raise RuntimeError(f"Timed out after {self._timeout:g} s of waiting for data in shared memory")
        if not (data := os.read(self._inbox, _NOTICE.size)):
            raise RuntimeError("The other rank's process has ended")
        tag, slot, numel = _NOTICE.unpack(data)
        self._arrived[tag].append((slot, numel))


class SharedMemory:
    """Exchanges between the ranks of one machine, with less copying than sockets and no work in gloo's threads.

    A sender copies its data into a free *slot* of its own file, and notifies the receiver. The receiver reads the slot
    in place and marks it free. A sender that finds no free slot adds one, and never waits.
    """

    LIMIT = 64 << 20
    """The most bytes to send to a peer at once. Slots stay allocated, so larger exchanges should use sockets."""

    def __init__(self, own: _MappedFile, peers: dict[int, _Peer]) -> None:
        self._own = own
        self._peers = peers
        self._slots: list[tuple[int, int]] = []  # capacity and offset, smallest first

    @classmethod
    def connect(cls, group: Any, timeout: timedelta) -> "SharedMemory | None":
        """None unless every rank can open every other's file, which takes Linux and one machine. Collective."""
        if dist.get_world_size(group) > _MOST_RANKS:
            return None
        rank, token, own, address = dist.get_rank(group), secrets.randbits(63), None, [0, 0, 0]
        with suppress(AttributeError, OSError):
            own = _MappedFile(os.memfd_create(f"runtime-{token}"))
            address = [os.getpid(), own.descriptor, token]
        addresses = _from_every_rank(group, address)
        files = {peer: file for peer, found in enumerate(addresses) if peer != rank and (file := _open(*found))}
        if not _on_every_rank(group, len(files) == len(addresses) - 1 and own is not None):
            return None
        outboxes = {peer: os.pipe() for peer in files}
        ends = _from_every_rank(group, [outboxes[peer][0] if peer != rank else 0 for peer in range(len(addresses))])
        peers = {}
        for peer, file in files.items():
            with suppress(OSError):
                inbox = os.open(f"/proc/{addresses[peer][0]}/fd/{ends[peer][rank]}", os.O_RDONLY)
                peers[peer] = _Peer(file, inbox, outboxes[peer], timeout.total_seconds())
        return cls(own, peers) if _on_every_rank(group, len(peers) == len(files)) and own else None

    def start(self, exchanges: Sequence[Exchange], tag: int) -> Received:
        """Start the exchanges, whose tensors all have one dtype."""
        dtype = exchanges[0].outgoing.dtype
        by_peer: dict[int, list[Exchange]] = defaultdict(list)
        for exchange in exchanges:
            by_peer[exchange.peer].append(exchange)
        for rank, items in by_peer.items():
            self._send(self._peers[rank], [item.outgoing for item in items], tag)
        waits = {rank: self._peers[rank].expect(tag) for rank in by_peer}

        @contextmanager
        def received() -> Iterator[list[Tensor]]:
            slots, parts = {}, {}
            for rank, items in by_peer.items():
                slots[rank], numel = waits[rank]()
                sizes = [item.incoming.numel() for item in items]
                if numel != sum(sizes):
                    raise RuntimeError(f"Rank {rank} sent {numel} elements where {sum(sizes)} were expected")
                parts[rank] = iter(self._peers[rank].file.data_of(slots[rank], numel, dtype).split_with_sizes(sizes))
            yield [next(parts[exchange.peer]) for exchange in exchanges]
            for rank, slot in slots.items():
                self._peers[rank].file.set_in_use(slot, False)

        return received()

    def _send(self, peer: _Peer, tensors: list[Tensor], tag: int) -> None:
        numel, dtype = sum(tensor.numel() for tensor in tensors), tensors[0].dtype
        slot = self._free_slot(_FLAG_BYTES + numel * dtype.itemsize)
        self._own.set_in_use(slot, True)
        torch.cat(tensors, out=self._own.data_of(slot, numel, dtype))
        peer.notify(tag, slot, numel)

    def _free_slot(self, size: int) -> int:
        for capacity, offset in self._slots:
            if capacity >= size and not self._own.is_in_use(offset):
                return offset
        # Pages that are never written take no memory, so rounding up only lets more sizes reuse the slot.
        capacity, offset = 1 << (size - 1).bit_length(), sum(capacity for capacity, _ in self._slots)
        os.ftruncate(self._own.descriptor, offset + capacity)
        self._slots = sorted([*self._slots, (capacity, offset)])
        return offset


def _open(process: int, descriptor: int, token: int) -> _MappedFile | None:
    path = f"/proc/{process}/fd/{descriptor}"
    with suppress(OSError):
        if os.readlink(path).startswith(f"/memfd:runtime-{token} "):  # on another machine, this is another process
            return _MappedFile(os.open(path, os.O_RDWR))
    return None


def _from_every_rank(group: Any, numbers: list[int]) -> list[list[int]]:
    table = torch.zeros(dist.get_world_size(group), len(numbers), dtype=torch.int64, device="cpu")
    table[dist.get_rank(group)] = table.new_tensor(numbers)
    dist.all_reduce(table, group=group)
    return table.tolist()


def _on_every_rank(group: Any, condition: bool) -> bool:
    return all(holds for (holds,) in _from_every_rank(group, [condition]))
