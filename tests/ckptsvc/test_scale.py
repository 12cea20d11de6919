"""What makes large checkpoints affordable, as counts. benchmarks/scale.py has the times and the memory."""

import json
import os
import struct
import zipfile
import zlib

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import ckptsvc
from ckptsvc.catalog import Checksums, Extent
from ckptsvc.export import threads
from ckptsvc.formats import open_source
from ckptsvc.formats.safetensors.plan import plan_one_file
from ckptsvc.formats.torchfile import archive, fields
from ckptsvc.options import ExportOptions
from ckptsvc.reading import ChecksumVerifier, TensorReader
from ckptsvc.storage import Reader, Store
from tests.support.at_scale import Model
from tests.support.cases import assert_export_is
from tests.support.native_at_scale import write_native
from tests.support.synthetic import rewrite, write_run


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counted(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.fixture(scope="module")
def stage3(tmp_path_factory):
    """12 ranks by 60 small tensors."""
    run = tmp_path_factory.mktemp("stage3")
    return run, write_run(run, [{f"w{n}": (n + 1, 17) for n in range(60)}], 12, 3)


def test_short_rows_take_a_read_for_each_rank_and_block(stage3, out, monkeypatch):
    run, truth = stage3
    monkeypatch.setattr(threads, "BLOCK_BYTES", 100_000)  # so that blocks end inside tensors
    reads = count_calls(monkeypatch, Reader, "read_into")
    ckptsvc.open(run)
    opening = len(reads)
    report = ckptsvc.convert(run, out, optimizer=True, fsync=False)
    assert_export_is(out, truth)
    data = reads[2 * opening :]
    assert len(data) < 12 * 60 * 3 / 10
    assert (sum(len(buffer) for *_, buffer in data), report.unchecked_bytes) == (report.checked_bytes, 0)


def test_names_that_every_rank_repeats_are_checked_once(stage3, monkeypatch):
    checked = count_calls(monkeypatch, fields, "shapes")
    ckptsvc.open(stage3[0])
    assert sum(bool(shapes) for shapes, *_ in checked) == 1


def test_a_large_pickle_is_read_once_for_all_gpus(tmp_path, monkeypatch):
    """It is also large enough for the memo to keep only what is named again, here from far behind."""
    write_run(tmp_path, [{"w": (5,)}], 3, 3)
    for rank, path in enumerate(sorted(tmp_path.glob("*/*model_states.pt"))):
        tree = torch.load(path)
        first = {"filler": [*map(str, range(300)), "x" * (3 << 20)], "shapes": tree["param_shapes"]}
        with monkeypatch.context() as patch:
            patch.setattr(torch.serialization, "location_tag", lambda _, rank=rank: f"cuda:{rank}")
            torch.save(first | tree, path)
    read = count_calls(monkeypatch, archive, "unpickle")
    assert ckptsvc.open(tmp_path).describe("w").shape == [5]
    assert sum(len(pickle) > 1 << 20 for pickle, *_ in read) == 1


def test_blocks_that_are_read_in_part_do_not_pile_up(tmp_path, out, monkeypatch):
    """One weight in two is exported, which leaves the blocks at both ends of each of its rows open."""
    model = Model.of_experts(60, 100, 100, states=())
    write_native(tmp_path / "run", model, 2)
    monkeypatch.setattr("ckptsvc.reading.checksums._MAX_INCOMPLETE", 8)
    left, finish = [], ChecksumVerifier.finish
    monkeypatch.setattr(
        ChecksumVerifier, "finish", lambda self, *rest: (left.append(len(self._incomplete)), finish(self, *rest))
    )
    wanted = list(model.shapes)[1::2]
    report = ckptsvc.convert(tmp_path / "run", out, include=wanted, fsync=False)
    assert (max(left) < 30, report.unchecked_bytes) == (True, 0)
    exported = load_file(out / "model.safetensors")
    assert all(np.array_equal(exported[name].ravel(), model.values(name)) for name in wanted)

    first = ckptsvc.open(tmp_path / "run").describe(wanted[0]).fragments["weight"][0]
    with open(tmp_path / "run" / "global_step3" / first.file, "r+b") as shard:
        shard.seek(first.offset)
        shard.write(b"flip")
    with pytest.raises(ckptsvc.DamagedCheckpoint, match="checksum"):
        ckptsvc.convert(tmp_path / "run", tmp_path / "again", include=wanted, fsync=False)


def test_offsets_past_4_gib(tmp_path):
    """torch writes the zip64 records, and leaves the data a hole in which we plant a few values."""
    count, planted = (1 << 30) + 100, struct.pack("<2f", 1.5, -2.5)
    write_run(tmp_path, [{"huge": (2,)}, {"behind": (2,)}], 1, 3)
    step = tmp_path / "global_step3"
    shard = step / "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"
    rewrite(
        step / "zero_pp_rank_0_mp_rank_00_model_states.pt",
        lambda tree: tree["param_shapes"][0].update(huge=torch.Size([count])),
    )
    tree = torch.load(shard)
    tree["optimizer_state_dict"]["optimizer_state_dict"]["state"] = {}
    tree["optimizer_state_dict"]["fp32_flat_groups"] = [torch.empty(count), torch.empty(2)]
    with torch.serialization.skip_data():
        torch.save(tree, shard)
    with zipfile.ZipFile(shard) as zipped, open(shard, "r+b") as file:
        for key, values in enumerate((planted, planted[4:] + planted[:4])):
            member = zipped.getinfo(f"{shard.stem}/data/{key}")
            name_and_extra = struct.unpack("<HH", os.pread(file.fileno(), 4, member.header_offset + 26))
            start = member.header_offset + 30 + sum(name_and_extra)
            os.pwrite(file.fileno(), values, start + member.file_size - 8)
    assert start > 1 << 32

    assert ckptsvc.open(tmp_path).read("huge", rows=slice(-3, None)).tolist() == [0, 1.5, -2.5]
    store = Store()
    planned = plan_one_file(open_source(store, str(tmp_path)).catalog, ExportOptions(), "a.safetensors")
    with store.reader() as reader:
        planned.fill(planned.size - 16, memoryview(tail := bytearray(16)), TensorReader(reader))
    assert (planned.size - len(planned.head), struct.unpack("<4f", tail)) == (4 * count + 8, (1.5, -2.5, -2.5, 1.5))


def test_a_checksum_of_more_than_4_gib(tmp_path):
    """Over zeros, CRC-32 comes round to the same value every 2**32 - 1 bytes."""
    (tmp_path / "file").touch()
    file, zeros = Store().file(str(tmp_path / "file")), (1 << 32) - 1 + 7
    checksums = {file: Checksums([Extent(0, 4 + zeros, zlib.crc32(b"data" + bytes(7)))])}
    whole = ChecksumVerifier(checksums)
    whole.count(file, 0, memoryview(b"data"))
    whole.merge([(file, 0, 4, 4 + zeros, zlib.crc32(bytes(7)))], 0)
    assert whole.checked_bytes == 4 + zeros


def test_optimizer_json_is_formatted_as_the_json_module_does(stage3, out):
    ckptsvc.convert(stage3[0], out, optimizer=True, rename=['w1=é"'], fsync=False)
    text = (out / "optimizer.json").read_text()
    assert text == json.dumps(json.loads(text), indent=2) + "\n"
