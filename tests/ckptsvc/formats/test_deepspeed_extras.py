"""What a crafted model file can ask of a run that resumes from it."""

import codecs

import pytest

from ckptsvc import Unsupported, limits
from ckptsvc.formats import open_source, read_extras
from ckptsvc.storage import Store
from tests.support.synthetic import write_run


def extras_of(run, client_state):
    write_run(run, [{"w": (5,)}], 1, 2, client_state=client_state)
    store = Store()
    return read_extras(store, open_source(store, str(run)).catalog)


@pytest.mark.parametrize(("scale", "expected"), [(1024, 1024.0), (10**400, None), (float("nan"), None)])
def test_only_a_finite_loss_scale_is_taken(scale, expected, tmp_path):
    extras = extras_of(tmp_path, {"optimizer": {"cur_scale": scale, "cur_iter": 3, "last_overflow_iter": -1}})
    assert (extras.loss_scaler or {}).get("scale") == expected


def test_one_text_cannot_be_made_into_bytes_without_end(tmp_path, monkeypatch):
    text = "x" * 10_000

    class Encoded:
        def __reduce__(self):
            return codecs.encode, (text, "latin1")

    monkeypatch.setattr(limits, "PICKLE_BYTES", 50_000)
    assert extras_of(tmp_path / "few", {"a": [Encoded(), Encoded()]}).client_state == {"a": [text.encode()] * 2}
    with pytest.raises(Unsupported, match="50,000 bytes"):
        extras_of(tmp_path / "many", {"a": [Encoded() for _ in range(6)]})
