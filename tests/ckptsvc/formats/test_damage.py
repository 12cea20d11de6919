"""Bad input gets one clear message, and never a wrong tensor."""

import random
import shutil

import pytest
import torch

import ckptsvc
from tests.support.cases import Case, assert_export_is, tree
from tests.support.synthetic import rewrite, write_run

SHAPES = [{"a": (40, 9), "b": (17,)}]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
DAMAGE = {
    "is missing": lambda path: path.unlink(),
    "is empty": lambda path: path.write_bytes(b""),
    "is cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10]),
    "git lfs pull": lambda path: path.write_bytes(LFS_POINTER),
    "was not written by torch.save": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "link to a file that does not exist": lambda path: (path.unlink(), path.symlink_to("gone")),
}


def flip(path, position, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize(
    ("name", "rank", "holds"),
    [
        ("z2-bf16-everything", 0, "optim"),
        ("z2-bf16-everything", 2, "optim"),
        ("z2-one-rank", 0, "optim"),
        ("z2-legacy-container", 1, "optim"),
        ("z3-bf16-everything", 1, "optim"),
        ("z3-bf16-everything", 0, "model"),
        ("z3-bf16-everything", 2, "model"),
    ],
)
def test_a_bad_shard_is_named_with_its_rank(name, rank, holds, cause, copy_of, refusal):
    case = copy_of(name)
    shard = case.shard(rank, holds)
    DAMAGE[cause](shard)
    message = refusal(case.run)
    assert f"{shard.name} (rank {rank})" in message
    assert cause in message


def test_a_missing_model_file(copy_of, refusal):
    case = copy_of("z2-fp16")
    (case.step / "mp_rank_00_model_states.pt").unlink()
    assert "mp_rank_00_model_states.pt" in refusal(case.run)


@pytest.mark.parametrize(
    ("name", "parameter", "state"),
    [
        ("z2-bf16-everything", "embed.weight", "weight"),
        ("z2-bf16-everything", "blocks.2.3.weight", "exp_avg_sq"),
        ("z2-bf16-everything", "blocks.1.1.weight", "weight"),
        ("z2-bf16-everything", "strided", "weight"),
        ("z3-bf16-everything", "blocks.1.1.weight", "weight"),
        ("z3-fp32", "head.weight", "exp_avg"),
        ("z0-bf16", "blocks.0.1.weight", "weight"),
    ],
)
def test_a_flipped_bit_fails_its_checksum(name, parameter, state, copy_of, refusal):
    case = copy_of(name)
    fragment = ckptsvc.open(case.run).describe(parameter).fragments[state][-1]
    flip(case.step / fragment.file, fragment.offset + 3, bit=2)
    message = refusal(case.run, "--optimizer")
    assert fragment.file in message
    assert "checksum" in message


def test_a_flipped_bit_in_padding_is_found_too(copy_of, refusal):
    case = copy_of("z2-bf16-everything")
    last = ckptsvc.open(case.run).describe("blocks.2.3.weight").fragments["weight"][-1]
    flip(case.step / last.file, last.offset + 4 * (last.stop - last.start))
    assert "(rank 2) is corrupt" in refusal(case.run)


@pytest.mark.parametrize("name", ["z2-bf16-everything", "z3-bf16-everything", "z0-bf16"])
@pytest.mark.slow
def test_no_flipped_bit_anywhere_changes_the_output(name, copy_of, tmp_path):
    case = copy_of(name)
    ckptsvc.convert(case.run, tmp_path / "sound", optimizer=True, fsync=False)
    sound = tree(tmp_path / "sound")
    rng = random.Random(0)
    refused = 0
    for attempt in range(120):
        path = rng.choice(sorted(case.step.iterdir()))
        size = path.stat().st_size
        position, bit = rng.choice([rng.randrange(size), size - 1 - rng.randrange(1500)]), rng.randrange(8)
        flip(path, position, bit)
        try:
            ckptsvc.convert(case.run, tmp_path / str(attempt), optimizer=True, fsync=False)
            assert tree(tmp_path / str(attempt)) == sound
        except ckptsvc.CkptsvcError:
            refused += 1
        flip(path, position, bit)
    assert refused > 40


@pytest.mark.slow
def test_a_corrupt_pickle_raises_only_our_errors(copy_of):
    """The legacy container has no checksums, so the damage reaches the pickle reader and all that follows it."""
    case = copy_of("z2-legacy-container")
    rng = random.Random(0)
    codes = set()
    for _ in range(400):
        path = rng.choice(sorted(case.step.iterdir()))
        position, bit = rng.randrange(3500), rng.randrange(8)
        flip(path, position, bit)
        try:
            ckptsvc.open(case.run).summary()
        except ckptsvc.CkptsvcError as error:
            codes.add(error.code)
        flip(path, position, bit)
    assert {"malformed_file", "shard_mismatch"} <= codes


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    "difference",
    [
        {"step": 4},
        {"world_size": 3},
        {"groups": [{"a": (41, 9), "b": (17,)}]},
        {"groups": [{"a": (40, 9)}, {"b": (17,)}]},
    ],
    ids=["step", "world size", "shapes", "groups"],
)
def test_a_shard_of_another_save_is_named(stage, rank, difference, tmp_path, refusal):
    settings = {"groups": SHAPES, "world_size": 2, "stage": stage}
    write_run(tmp_path / "a" / "checkpoint", **settings)
    write_run(tmp_path / "b" / "checkpoint", **settings | difference)
    ours, theirs = Case(tmp_path / "a"), Case(tmp_path / "b")
    shutil.copy(theirs.shard(rank), ours.shard(rank))
    message = refusal(ours.run)
    assert f"{ours.shard(rank)} (rank {rank})" in message
    assert "from another step or run" in message


def test_a_first_shard_from_a_smaller_run_does_not_make_the_others_leftovers(tmp_path, refusal):
    write_run(tmp_path / "a" / "checkpoint", SHAPES, 2, 3)
    write_run(tmp_path / "b" / "checkpoint", SHAPES, 1, 3)
    shutil.copy(Case(tmp_path / "b").shard(0), Case(tmp_path / "a").shard(0))
    assert refusal(tmp_path / "a" / "checkpoint").startswith(f"error: {Case(tmp_path / 'a').shard(0)} (rank 0) is from")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stage_3_model_file_of_another_step_is_named(rank, tmp_path, refusal):
    write_run(tmp_path / "a" / "checkpoint", SHAPES, 2, 3, frozen={"f": (5,)})
    write_run(tmp_path / "b" / "checkpoint", SHAPES, 2, 3, frozen={"f": (5,)}, step=2)
    path = Case(tmp_path / "a").shard(rank, "model")
    shutil.copy(Case(tmp_path / "b").shard(rank, "model"), path)
    assert refusal(tmp_path / "a" / "checkpoint").startswith(f"error: {path} (rank {rank}) is from another step")


def test_a_shard_under_another_ranks_name(copy_of, refusal):
    case = copy_of("z3-fp32")
    shutil.copy(case.shard(0), case.shard(1))
    assert "(rank 1) was written by rank 0" in refusal(case.run)


def test_leftovers_of_a_reused_tag_are_ignored_and_named(tmp_path, out):
    write_run(tmp_path / "run", SHAPES, 4, 3, seed=1)
    truth = write_run(tmp_path / "again", SHAPES, 2, 3)
    shutil.copytree(tmp_path / "again", tmp_path / "run", dirs_exist_ok=True)
    report = ckptsvc.convert(tmp_path / "run", out, optimizer=True)
    assert_export_is(out, truth)
    assert "zero_pp_rank_3" in report.warnings[0]


def test_a_state_that_is_not_elementwise_refuses_only_the_optimizer(tmp_path, refusal, out):
    write_run(tmp_path / "checkpoint", SHAPES, 2, 2)
    for rank in range(2):
        state = lambda saved: saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]  # noqa: E731
        rewrite(Case(tmp_path).shard(rank), lambda saved, state=state: state(saved).update(absmax=torch.ones(3)))
    assert "absmax" in refusal(tmp_path / "checkpoint", "--optimizer")
    assert ckptsvc.convert(tmp_path / "checkpoint", out).tensor_count == 2


def test_entries_that_are_not_plain_tensors_are_never_dropped_in_silence(tmp_path, refusal, out):
    write_run(tmp_path / "run", SHAPES, 1, 2)
    model = tmp_path / "run" / "global_step3" / "mp_rank_00_model_states.pt"
    rewrite(model, lambda saved: saved["module"].update(sparse=torch.eye(3).to_sparse(), _extra_state={"a": 1}))
    assert "sparse" in refusal(tmp_path / "run")
    report = ckptsvc.convert(tmp_path / "run", out, allow_missing=True)
    assert report.missing == ["sparse"]
    assert "_extra_state" in report.warnings[0]


def test_a_file_that_changes_after_opening_is_not_read(copy_of):
    case = copy_of("z3-fp32")
    checkpoint = ckptsvc.open(case.run)
    case.shard(1).write_bytes(case.shard(1).read_bytes())
    with pytest.raises(ckptsvc.DamagedCheckpoint, match=r"rank 1\) was changed"):
        checkpoint.read("head.weight")
