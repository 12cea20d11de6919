"""Input past each documented limit is refused by name, by a process with little memory and CPU time."""

import json
import pickle
import resource
import shutil
import struct

import pytest
import torch

import ckptsvc
from ckptsvc import limits
from ckptsvc.formats.native.manifest import render_manifest
from tests.fuzz.encodings import decoded, with_header, zipped
from tests.support.cases import FIXTURES, assert_same_tensors, load_export
from tests.support.processes import run_command
from tests.support.synthetic import rewrite, write_run

MEMORY, CPU_SECONDS = 512 << 20, 30
CAPS = f"""import resource
resource.setrlimit({resource.RLIMIT_AS}, ({MEMORY}, {MEMORY}))
resource.setrlimit({resource.RLIMIT_CPU}, ({CPU_SECONDS}, {CPU_SECONDS}))"""
MODEL_FILE = "mp_rank_00_model_states.pt"
TWICE = b"2\x86"  # makes a pair of the value before it, and so doubles the cost of walking or hashing it


def capped(source):
    return run_command("inspect", source, before=CAPS)


def with_hole(path, start, size, end=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size - len(end))
        file.seek(0, 2)
        file.write(end)


def model_pickle(pickled):
    return lambda folder: (folder / MODEL_FILE).write_bytes(zipped({"a/data.pkl": b"\x80\x02" + pickled}))


def model_entries(**entries):
    def write(folder):
        write_run(folder, [{"w": (4,)}], 1, 2)
        rewrite(folder / "global_step3" / MODEL_FILE, lambda saved: saved.update(entries))

    return write


def optimizer_state(state):
    def write(folder):
        write_run(folder, [{"w": (4,)}], 1, 2)
        (path,) = folder.glob("*/*optim_states.pt")
        rewrite(path, lambda saved: saved["optimizer_state_dict"].update(base_optimizer_state=state))

    return write


def buffers(**tensors):
    return model_entries(module={"w": torch.zeros(4), **tensors}, buffer_names=list(tensors))


def zip_that_claims(members, directory_bytes):
    size = 300 << 20
    end = struct.pack("<4s28xQQQ", b"PK\x06\x06", members, directory_bytes, 0)
    end += struct.pack("<4s4xQ4x", b"PK\x06\x07", size - 98) + b"PK\x05\x06" + bytes(18)
    return lambda folder: with_hole(folder / MODEL_FILE, b"PK\x03\x04", size, end)


def header(text):
    return lambda folder: (folder / "model.safetensors").write_bytes(with_header(text().encode()))


def empty_tensor(shape, name="a"):
    return header(lambda: json.dumps({name: {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}}))


def ties(count):
    """The cheapest way to many names."""

    def text():
        tied = json.dumps(dict.fromkeys(map(str, range(count - 1)), "a"))
        tensor = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
        return json.dumps({"__metadata__": {"ckptsvc.version": "1", "ckptsvc.tied": tied}, "a": tensor})

    return header(text)


def edited(fixture, name, change):
    def write(folder):
        shutil.copytree(FIXTURES / fixture, folder, dirs_exist_ok=True)
        tree, encode = decoded(name, (folder / name).read_bytes())
        change(tree)
        (folder / name).write_bytes(encode(tree))

    return write


def manifest(change):
    return edited("formats/native-1/run/global_step3", "zero-manifest.json", lambda tree: change(tree["parts"][0]))


def dcp_metadata(change):
    return edited("checkpoints/dcp-fsdp2/checkpoint", ".metadata", lambda tree: change(tree.state))


def large_dcp_metadata(data_bytes, size):
    def write(folder):
        with_hole(folder / "__0_0.distcp", b"PK", data_bytes)
        with_hole(folder / ".metadata", b"\x80\x04", size)

    return write


def first(mapping):
    return next(iter(mapping.values()))


PAST = {
    "67,108,864 bytes of pickle": [model_pickle(bytes(limits.PICKLE_BYTES)), large_dcp_metadata(9, (64 << 20) + 1)],
    "2,147,483,648 bytes of pickle": [large_dcp_metadata(1 << 40, (2 << 30) + 1)],
    "10,000,000 pickle operations": [model_pickle(b"N" + b"\x94" * limits.PICKLE_OPERATIONS)],
    "10,000,000 values": [
        model_pickle(b"N" + TWICE * 90 + b"."),
        model_entries(param_shapes=[dict.fromkeys(map(str, range(4000)), (1,))] * 4000),
        header(lambda: '{"a":[' + "[]," * (limits.VALUES // 2) + "0]}"),
    ],
    "100 levels of nesting": [
        model_pickle(b"(" * 100_000),
        model_pickle(b")" + b"\x85" * 300_000 + b"."),
        header(lambda: "[" * 100_000),
    ],
    "1,000,000 zip members": [zip_that_claims(1_000_001, 50 << 20)],
    "268,435,456 bytes of zip directory": [zip_that_claims(1, (256 << 20) + 1)],
    "100,000,000 bytes": [
        lambda folder: with_hole(folder / "model.safetensors", struct.pack("<Qc", 10**8 + 1, b"{"), 10**9),
        lambda folder: with_hole(folder / "zero-manifest.json", b"{", 10**8 + 1),
    ],
    "250,000 tensors": [ties(250_001)],
    "1,000,000 tensors in a file": [header(lambda: json.dumps(dict.fromkeys(range(1_000_001), 0)))],
    "256 states": [
        optimizer_state({"state": {0: dict.fromkeys(range(30_000), 1)}, "param_groups": [{"params": [0] * 30_000}]})
    ],
    "32 dimensions": [
        buffers(b=torch.zeros([1] * 33)),
        empty_tensor([0] * 33),
        manifest(lambda part: part["parameters"]["scalar"]["tensors"]["weight"].update(shape=[1] * 33)),
        dcp_metadata(lambda metadata: first(metadata["state_dict_metadata"]).state.update(size=(1,) * 33)),
    ],
    "281,474,976,710,656 elements": [empty_tensor([2**40, 2**40, 0]), buffers(b=torch.zeros(0, 2**25, 2**25))],
    "268,435,456 bytes that expanded": [
        buffers(b=torch.zeros(1).expand(2**20, 2**20)),
        buffers(**{name: torch.zeros(1).expand(2**25) for name in "abc"}),
    ],
    "4,096 characters in a name": [
        empty_tensor([0], "a" * 4097),
        dcp_metadata(lambda metadata: first(metadata["storage_data"]).state.update(relative_path="a" * 4097)),
    ],
    "65,536 ranks": [model_entries(mp_world_size=65_537), manifest(lambda part: part.update(files=[{}] * 65_537))],
}


@pytest.mark.parametrize(("limit", "number"), [(limit, n) for limit in PAST for n in range(len(PAST[limit]))])
def test_input_past_a_limit_is_refused_by_name(limit, number, tmp_path):
    PAST[limit][number](tmp_path)
    outcome = capped(tmp_path)
    assert (outcome.returncode, outcome.stderr.count("\n")) == (1, 1), outcome.stderr
    assert f"past the limit of {limit}" in outcome.stderr


@pytest.mark.parametrize(
    "pickled",
    [
        b"}" + b")" + b"\x85" * 300_000 + b"Ns.",
        b"}K\x01" + TWICE * 90 + b"Ns.",
        b"ccollections\nOrderedDict\nN" + TWICE * 90 + b"N\x86\x85\x85R.",
        b"ccollections\nOrderedDict\nN" + b"\x85" * 300_000 + b"N\x86\x85\x85R.",
        b"ctorch._utils\n_rebuild_tensor_v2\nq\x00(" + b"N" * 200_000 + b"tq\x01" + b"h\x00h\x01R0" * 200_000 + b".",
        b"Nr\xff\xff\xff\x7f.",
        b"\x8e" + struct.pack("<Q", 1 << 50),
    ],
    ids=["deep key", "wide key", "wide key in a call", "deep key in a call", "long arguments", "memo", "length"],
)
def test_a_pickle_that_would_exhaust_python_is_merely_malformed(pickled, tmp_path):
    model_pickle(pickled)(tmp_path)
    outcome = capped(tmp_path)
    assert (outcome.returncode, outcome.stderr.count("\n")) == (1, 1), outcome.stderr
    assert "malformed" in outcome.stderr


def test_a_dict_that_holds_itself_many_times_is_not_walked_for_ever(tmp_path):
    state = {}
    state.update(dict.fromkeys(range(30_000), state))
    optimizer_state({"state": state, "param_groups": [{"params": list(state)}]})(tmp_path)
    assert "is not laid out as its trainer writes it" in capped(tmp_path).stderr


def test_input_at_the_limits_is_read(tmp_path, out):
    tensors = {"a" * 4096: torch.rand([1] * 32), "empty": torch.zeros(0, 2**24, 2**24), "b": torch.rand(1).expand(9, 9)}
    buffers(**tensors)(tmp_path / "run")
    ckptsvc.convert(tmp_path / "run", out)
    found = load_export(out)
    assert_same_tensors({name: found[name] for name in tensors}, tensors)


def test_commas_in_strings_are_not_counted_as_values(tmp_path):
    """A native shard's header holds the whole client state as one string."""
    text = '\\",\\\\' + "," * limits.VALUES
    header(lambda: '{"__metadata__":{"own":"' + text + '"}}')(tmp_path)
    assert len(ckptsvc.open(tmp_path)) == 0


def test_the_limits_of_dcp_metadata_grow_with_its_data(copy_of, monkeypatch, refusal):
    run = copy_of("dcp-fsdp2").run
    metadata = pickle.loads((run / ".metadata").read_bytes())
    monkeypatch.setattr(limits, "PICKLE_OPERATIONS", 20 * len(metadata.storage_data))
    assert "pickle operations" in refusal(run)
    monkeypatch.setattr(limits, "DCP_BYTES_FOR_A_PICKLE", 20_000)
    assert "gain" in ckptsvc.open(run)


def test_a_manifest_that_could_not_be_read_again_is_not_written(monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 2)
    with pytest.raises(ckptsvc.OutputError, match="could not be loaded again"):
        render_manifest({"parts": [{"parameters": dict.fromkeys("abc", 0)}]})
