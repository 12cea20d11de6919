"""Pickles are data: nothing in them runs, and none can exhaust us."""

import collections
import os
import pickle
import zipfile

import numpy
import pytest
import torch

import ckptsvc
from ckptsvc.formats.torchfile import Name, Opaque
from ckptsvc.formats.torchfile.pickling import dumps
from ckptsvc.formats.torchfile.unpickle import unpickle
from ckptsvc.storage import File
from tests.support.cases import Case, assert_export_is, load_export
from tests.support.synthetic import rewrite, write_run

SOMEWHERE = File("somewhere", 0, 0, 0)


def checkpoint_with(pickled, folder):
    folder.mkdir()
    with zipfile.ZipFile(folder / "mp_rank_00_model_states.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
    return folder


class Runs:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_nothing_is_called_or_imported(tmp_path, out, monkeypatch):
    marker = tmp_path / "ran"
    (tmp_path / "planted.py").write_text(f"open({str(marker)!r}, 'w')\nclass Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    state = {"a": Runs(os.mkdir, (str(marker),)), "b": Runs(eval, (f"open({str(marker)!r}, 'w')",))}
    truth = write_run(tmp_path / "run", [{"w": (4,)}], 2, 2, client_state=state)
    ckptsvc.convert(tmp_path / "run", out, optimizer=True)
    assert_export_is(out, truth)
    value, _ = unpickle(b"\x80\x02cplanted\nThing\n)\x81.", 0, {}, SOMEWHERE)
    assert (type(value), value.maker) == (Opaque, Name("planted", "Thing"))
    assert not marker.exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_values_come_back_as_python_reads_them(protocol):
    shared = ["é\udc80", 1.5]
    value = {"a": [None, True, False, 0, 255, 65535, -1, 2**40, -(2**70), (), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)]}
    value |= {7: shared, (1, "k"): shared, "long": list(range(3000)), "text": "x" * 70_000}
    data = pickle.dumps(value, protocol)
    assert unpickle(data, 0, {}, SOMEWHERE) == (value, len(data))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_any_client_state_is_passed_over(protocol, tmp_path, out):
    loop = []
    loop.append(loop)
    state = [loop, {1, 2}, frozenset("ab"), bytearray(9), collections.deque([1]), collections.Counter("aab"), 1j]
    state += [
        numpy.eye(3),
        torch.device("cpu"),
        range(3),
        {((1, 2), 3): 4, 2**80: 5},
        torch.zeros(2, dtype=torch.cdouble),
    ]
    truth = write_run(tmp_path / "run", [{"w": (4,)}], 2, 2)
    path = tmp_path / "run" / "global_step3" / "mp_rank_00_model_states.pt"
    torch.save(torch.load(path) | {"mine": state}, path, pickle_protocol=protocol)
    ckptsvc.convert(tmp_path / "run", out, optimizer=True)
    assert_export_is(out, truth)


def test_hyperparameters_of_any_type_become_json(tmp_path):
    write_run(tmp_path / "checkpoint", [{"w": (4,)}], 1, 2)
    odd = {
        "lr": numpy.float64(0.25),
        "eps": torch.tensor(0.5),
        "bound": float("inf"),
        "dtype": torch.half,
        "r": range(2),
        "no float": 10**400,
    }
    rewrite(
        Case(tmp_path).shard(0),
        lambda s: s["optimizer_state_dict"]["base_optimizer_state"]["param_groups"][0].update(odd),
    )
    found = ckptsvc.open(tmp_path / "checkpoint").state("w")["hyperparameters"]
    assert found.pop("no float") == "<too large>"
    assert found == {"lr": 0.25, "eps": 0.5, "bound": "inf", "dtype": "torch.float16", "r": "<__builtin__.xrange>"}


class WithKeywords:
    def __getnewargs_ex__(self):
        return (1,), {"size": 2}

    def __new__(cls, first=0, *, size=0):
        made = super().__new__(cls)
        made.__dict__["given"] = (first, size)
        return made

    def __getstate__(self):
        return None


def test_what_protocol_4_has_operations_for_can_be_written_again_in_protocol_2():
    loop = []
    loop.append((loop,))
    value, _ = unpickle(pickle.dumps([{1, 2}, frozenset("a"), WithKeywords(), loop], 4), 0, {}, SOMEWHERE)
    first, second, third, loop = pickle.loads(dumps(value, lambda _: None))
    assert (first, second, third.given) == ({1, 2}, frozenset("a"), (1, 2))
    assert loop[0][0] is loop


def test_the_oldest_protocols_are_refused_by_name(tmp_path, refusal):
    assert "pickle protocol 0 or 1" in refusal(checkpoint_with(pickle.dumps({"a": 1}, 0), tmp_path / "step"))


def test_a_tensor_as_a_device_without_storages_saves_it(tmp_path, out):
    write_run(tmp_path / "run", [{"w": (4,)}], 1, 2)
    path = tmp_path / "run" / "global_step3" / "mp_rank_00_model_states.pt"
    saved = Runs(torch._utils._rebuild_device_tensor_from_cpu_tensor, (torch.rand(3), torch.float32, "cpu", False))
    rewrite(path, lambda model: model["module"].update(b=saved))
    ckptsvc.convert(tmp_path / "run", out)
    assert torch.equal(load_export(out)["b"], torch.load(path)["module"]["b"])


def test_a_zip_member_that_reaches_into_the_next_is_refused(tmp_path, refusal):
    """Without checksums, nothing else would show that its data has moved."""
    torch.serialization.set_crc32_options(False)
    try:
        write_run(tmp_path / "checkpoint", [{"w": (100,)}], 1, 3)
    finally:
        torch.serialization.set_crc32_options(True)
    path = Case(tmp_path).shard(0)
    data = bytearray(path.read_bytes())
    data[max(zipfile.ZipFile(path).infolist()[1:], key=lambda member: member.file_size).header_offset + 29] += 1
    path.write_bytes(data)
    assert "overlaps the next" in refusal(tmp_path / "checkpoint", "--optimizer")


@pytest.mark.parametrize("zip64", [False, True])
def test_a_zip_that_another_tool_packed_again(zip64, copy_of, out, monkeypatch):
    case = copy_of("z3-bf16-everything")
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    for path in case.step.iterdir():
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            archive.comment = b"x" * 1000
            for name, data in members.items():
                archive.writestr(name, data)
    assert ckptsvc.convert(case.run, out, optimizer=True).unchecked_bytes == 0
    assert_export_is(out, case.truth)


def test_a_file_saved_without_checksums_is_reported_as_unchecked(tmp_path, out):
    torch.serialization.set_crc32_options(False)
    try:
        truth = write_run(tmp_path / "run", [{"w": (100,)}], 2, 3)
    finally:
        torch.serialization.set_crc32_options(True)
    report = ckptsvc.convert(tmp_path / "run", out, optimizer=True)
    assert_export_is(out, truth)
    assert (report.checked_bytes, report.unchecked_bytes) == (0, 1200)
    assert "could not be checked" in report.notes[0]
