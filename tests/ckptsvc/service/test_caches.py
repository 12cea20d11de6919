"""The server's caches are limited by the size of their values, not only by their number."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from ckptsvc.options import ExportOptions
from ckptsvc.service import exports, registry
from ckptsvc.service.cache import LRUCache
from tests.support.synthetic import write_run


def test_the_least_recently_used_are_evicted_and_the_newest_always_stays():
    cache = LRUCache(10, len)
    for key in ("aaaa", "bbbb", "aaaa", "cccc"):
        assert cache.get(key, 0, lambda key=key: key) == key
    assert [key in cache for key in ("aaaa", "bbbb", "cccc")] == [True, False, True]
    assert (cache.get("aaaa", 0, lambda: "same"), cache.get("aaaa", 1, lambda: "newer!")) == ("aaaa", "newer!")
    assert "cccc" in cache
    cache.get("huge", 0, lambda: "x" * 99)
    assert [key in cache for key in ("aaaa", "cccc", "huge")] == [False, False, True]


def test_concurrent_callers_make_a_value_once():
    cache, made, barrier = LRUCache(10, len), [], threading.Barrier(8)

    def make():
        made.append(threading.Event().wait(0.02))
        return "value"

    def ask(_):
        barrier.wait(60)
        return cache.get("key", 0, make)

    with ThreadPoolExecutor(8) as pool:
        assert (set(pool.map(ask, range(8))), len(made)) == ({"value"}, 1)


def test_catalogs_and_plans_are_evicted_by_their_tensor_count(tmp_path, monkeypatch):
    for module in (registry, exports):
        monkeypatch.setattr(module, "_TENSORS_KEPT", 100)
    for name in "abc":
        write_run(tmp_path / name, [{f"w{n}": (2,) for n in range(40)}], 1, 2)
    steps = registry.Registry([str(tmp_path)])
    plans, held = exports.ExportPlans(steps), []
    for entry in steps.entries():
        source = steps.source(entry.id)
        download = plans.file(source, ExportOptions(), "model.safetensors")
        assert plans.file(source, ExportOptions(), "model.safetensors") is download  # so its ETag is cached too
        held.append((weakref.ref(source), weakref.ref(download)))
    assert [[ref() is not None for ref in pair] for pair in held] == [[False, False], [True, True], [True, True]]
