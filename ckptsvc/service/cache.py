"""A size-limited cache whose entries are invalidated by a version."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class LRUCache(Generic[T]):
    """Keeps the most recently used values while their sizes add up to at most `capacity`. The newest always stays."""

    def __init__(self, capacity: int, size_of: Callable[[T], int]) -> None:
        self._free = capacity
        self._size_of = size_of
        self._entries: dict[Hashable, tuple[T, Hashable, int]] = {}  # value, version and size; the oldest first
        self._lock = threading.Lock()
        self._key_locks: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, version: Hashable, make: Callable[[], T]) -> T:
        """Calls `make` unless the key has a value of this version. Concurrent callers wait for one call."""
        with self._lock:
            key_lock = self._key_locks.setdefault(key, threading.Semaphore())
        with key_lock:
            with self._lock:
                if key in self._entries:
                    if self._entries[key][1] == version:
                        self._entries[key] = self._entries.pop(key)
                        return self._entries[key][0]
                    self._evict(key)
            value = make()
            size = self._size_of(value)
            with self._lock:
                self._free -= size
                while self._free < 0 and self._entries:
                    self._evict(next(iter(self._entries)))
                self._entries[key] = value, version, size
            return value

    def _evict(self, key: Hashable) -> None:
        self._free += self._entries.pop(key)[2]
