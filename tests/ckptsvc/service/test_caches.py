"""What a server keeps in memory is bounded by its size, and not only by its count."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from ckptsvc.options import ExportOptions
from ckptsvc.service import exports, registry
from ckptsvc.service.recent import Recent
from tests.support.synthetic import write_run


def test_the_least_recently_used_make_room_and_the_last_always_stays():
    recent = Recent(10, len)
    for key in ("aaaa", "bbbb", "aaaa", "cccc"):
        assert recent.get(key, 0, lambda key=key: key) == key
    assert [key in recent for key in ("aaaa", "bbbb", "cccc")] == [True, False, True]
    assert (recent.get("aaaa", 0, lambda: "same"), recent.get("aaaa", 1, lambda: "newer!")) == ("aaaa", "newer!")
    assert "cccc" in recent
    recent.get("huge", 0, lambda: "x" * 99)
    assert [key in recent for key in ("aaaa", "cccc", "huge")] == [False, False, True]


def test_a_crowd_makes_a_value_once():
    recent, made, crowd = Recent(10, len), [], threading.Barrier(8)

    def make():
        made.append(threading.Event().wait(0.02))
        return "value"

    def ask(_):
        crowd.wait(60)
        return recent.get("key", 0, make)

    with ThreadPoolExecutor(8) as pool:
        assert (set(pool.map(ask, range(8))), len(made)) == ({"value"}, 1)


def test_catalogs_and_plans_are_let_go_by_their_tensors(tmp_path, monkeypatch):
    for module in (registry, exports):
        monkeypatch.setattr(module, "_TENSORS_KEPT", 100)
    for name in "abc":
        write_run(tmp_path / name, [{f"w{n}": (2,) for n in range(40)}], 1, 2)
    steps = registry.Registry([str(tmp_path)])
    plans, held = exports.Exports(steps.store), []
    for entry in steps.entries():
        source = steps.source(entry.id)
        offer = plans.file(source, ExportOptions(), "model.safetensors")
        assert plans.file(source, ExportOptions(), "model.safetensors") is offer  # and with it its ETag
        held.append((weakref.ref(source), weakref.ref(offer)))
    assert [[ref() is not None for ref in pair] for pair in held] == [[False, False], [True, True], [True, True]]
