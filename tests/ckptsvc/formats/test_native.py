"""The runtime's format, read without torch's help. The fixture of each version is never regenerated."""

import json
import random
import shutil
import tracemalloc

import pytest
from safetensors.torch import load, load_file

import ckptsvc
from ckptsvc.formats.native.commit import prune
from ckptsvc.formats.native.manifest import render_manifest
from tests.fuzz.encodings import sealed
from tests.support.cases import FIXTURES, assert_export_is, assert_same_tensors, tree
from tests.support.native_at_scale import write_hollow_checkpoint
from tests.support.processes import serving

VERSION_1 = FIXTURES / "formats" / "native-1"
TRUTH = load_file(VERSION_1 / "truth.safetensors")


@pytest.fixture
def step(tmp_path):
    return shutil.copytree(VERSION_1 / "run", tmp_path / "run") / "global_step3"


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def edit_manifest(step, change, reseal):
    path = step / "zero-manifest.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    if reseal:
        del manifest["crc32"]
    path.write_bytes(render_manifest(manifest) if reseal else json.dumps(manifest, indent=2, sort_keys=True).encode())


@pytest.mark.parametrize("pattern", [".", "global_step3", "*/zero-manifest.json", "*/rank-00001-*"])
def test_version_1_converts_bit_for_bit(pattern, out):
    source = VERSION_1 / "run" if pattern == "." else next((VERSION_1 / "run").glob(pattern))
    report = ckptsvc.convert(source, out, optimizer=True)
    assert_export_is(out, TRUTH)
    assert (report.step, report.unchecked_bytes, report.from_16_bit) == (3, 0, ["frozen.weight", "frozen.bias"])


def test_what_it_says_of_the_run():
    checkpoint = ckptsvc.open(VERSION_1 / "run")
    summary, state = checkpoint.summary(), checkpoint.state("head.weight")
    assert (summary.format, summary.stage, summary.world_size, summary.precision) == ("native", 3, 2, "fp16")
    assert (state["step"], state["hyperparameters"]["betas"]) == (3, [0.9, 0.999])
    assert checkpoint.describe("head.weight").tied_to == "embed.weight"


def test_a_newer_version_is_refused_as_such(step, refusal):
    edit_manifest(step, lambda manifest: manifest.update(version=2, parts="something else"), reseal=False)
    assert "format version 2, and this release of ckptsvc reads up to version 1. Upgrade" in refusal(step)


def test_a_manifest_may_be_laid_out_anew_but_not_changed(step, refusal):
    edit_manifest(step, lambda manifest: None, reseal=False)
    assert ckptsvc.open(step).step == 3
    edit_manifest(step, lambda manifest: manifest["training"].update(step=4), reseal=False)
    assert "fails its checksum" in refusal(step)


@pytest.mark.parametrize(
    "change",
    [
        lambda part: part["files"][0].update(name="../" + part["files"][0]["name"]),
        lambda part: part["files"][0].update(crc32=""),
        lambda part: part["files"][1].update(sections={}),
        lambda part: part["parameters"]["scalar"]["tensors"]["weight"].update(offset=1 << 40),
        lambda part: part["parameters"]["scalar"]["tensors"]["weight"].update(shape=[-1]),
        lambda part: part["parameters"]["scalar"].update(group=2),
        lambda part: part["parameters"].update(scalar={"tied_to": "nothing"}),
        lambda part: part.update(files=[]),
        lambda part: part.update(files=part["files"][:1] * 2),
        lambda part: part["groups"][0].update(parameters=["nothing"]),
    ],
)
def test_a_made_up_manifest_is_refused(change, step, refusal):
    edit_manifest(step, lambda manifest: change(manifest["parts"][0]), reseal=True)
    assert str(step) in refusal(step)


@pytest.mark.parametrize("wrong", [{"parts": [{}]}, {"assets": [[]]}])
def test_pruning_passes_over_a_made_up_manifest(wrong, step):
    shutil.copytree(step, step.with_name("later"))
    older = shutil.copytree(step, step.with_name("a"))
    manifest = json.loads((older / "zero-manifest.json").read_text()) | wrong
    (older / "zero-manifest.json").write_bytes(sealed(manifest))
    prune(str(step.parent), 1, [])
    assert tree(older).keys() == tree(step).keys()


@pytest.mark.parametrize(("size", "cause"), [(None, "is missing"), (0, "is empty"), (999, "is cut short")])
def test_a_bad_shard_is_named_with_its_rank(size, cause, step, refusal):
    (shard,) = step.glob("rank-00001-*")
    shard.unlink() if size is None else shard.write_bytes(shard.read_bytes()[:size])
    assert f"{shard.name} (rank 1) {cause}" in refusal(step)


def test_shards_without_a_manifest_are_incomplete(step, refusal):
    (step / "zero-manifest.json").unlink()
    assert "is incomplete" in refusal(step.parent)


def test_shards_on_another_node(step, tmp_path, out):
    (tmp_path / "node").mkdir()
    shutil.move(next(step.glob("rank-00001-*")), tmp_path / "node")
    ckptsvc.convert(step, out, optimizer=True, shard_dirs=[tmp_path / "node"])
    assert_export_is(out, TRUTH)


def test_no_flipped_bit_anywhere_changes_the_output(step, tmp_path):
    ckptsvc.convert(step, tmp_path / "sound", optimizer=True, fsync=False)
    rng = random.Random(0)
    refused = 0
    for attempt in range(100):
        path = rng.choice(sorted(step.iterdir()))
        flip(path, position := rng.randrange(path.stat().st_size))
        try:
            ckptsvc.convert(step, tmp_path / str(attempt), optimizer=True, fsync=False)
            assert tree(tmp_path / str(attempt)) == tree(tmp_path / "sound")
        except ckptsvc.DamagedCheckpoint:
            refused += 1
        flip(path, position)
    assert refused > 30


def test_even_the_smallest_read_verifies_what_it_touches(step):
    fragment = ckptsvc.open(step).describe("twice.weight").fragments["exp_avg"][1]
    with serving(step) as client:
        url = f"/v1/checkpoints/{client.get('/v1/checkpoints').json()['items'][0]['id']}/parameters/twice.weight/state"
        query = {"states": "exp_avg", "rows": "6:7"}
        assert_same_tensors(
            load(client.get(url, params=query).content), {"exp_avg": TRUTH["twice.weight::exp_avg"][6:]}
        )
        flip(step / fragment.file, fragment.offset + 4 * (fragment.stop - fragment.start) - 1)
        assert client.get(url, params=query).json()["code"] == "checksum_mismatch"
    with pytest.raises(ckptsvc.DamagedCheckpoint, match=r"\(rank 1\) is corrupt"):
        ckptsvc.open(step).read("twice.weight", "exp_avg", rows=(6, 7))


def test_the_fragment_map_does_not_grow_with_ranks_times_tensors(tmp_path):
    write_hollow_checkpoint(tmp_path, ranks=256, tensors=400, shape=(256, 4))
    tracemalloc.start()
    checkpoint = ckptsvc.open(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 256 * 400 * 3 * 20  # well under one Python object for each fragment
    assert [fragment.rank for fragment in checkpoint.describe("layers.399.weight").fragments["exp_avg"]] == list(
        range(256)
    )
