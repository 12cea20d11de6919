"""Each option of `convert`, checked by loading the export with the safetensors package."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckptsvc
from tests.support.cases import Case, assert_export_is, assert_same_tensors, load_export, tree

CASE = Case.named("z2-bf16-everything")


@pytest.fixture
def convert(cli, out):
    def run(*options, source=CASE.run):
        outcome = cli("convert", source, out, "--no-fsync", *options)
        assert outcome.status == 0, outcome.stderr
        return outcome

    return run


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_dtype_narrows_float_weights_and_nothing_else(name, dtype, convert, out):
    convert("--dtype", name, "--optimizer")
    narrowed = {key: value.to(dtype) for key, value in CASE.weights.items() if value.is_floating_point()}
    del narrowed["scale"], narrowed["strided"]  # buffers that this bf16 run kept in fp32
    assert_export_is(out, CASE.truth | narrowed)


def test_fp16_overflow_is_reported(tmp_path, convert, out):
    save_file(
        {"big": torch.tensor([1e5, -7e4, 65519.0, torch.inf]), "small": torch.ones(2)}, tmp_path / "a.safetensors"
    )
    assert (
        "fp16 overflow: 2 values became infinite, in big (2)"
        in convert("--dtype", "fp16", source=tmp_path / "a.safetensors").stderr
    )
    assert load_export(out)["big"].tolist() == [torch.inf, -torch.inf, 65504, torch.inf]


def test_include_and_exclude(convert, out):
    outcome = convert(
        "--include", "blocks.*", "--include", "gain", "--exclude", "*.bias", "--exclude", "typo", "--optimizer"
    )
    wanted = [key for key in CASE.truth if key.startswith(("blocks.", "gain")) and ".bias" not in key]
    assert_export_is(out, {key: CASE.truth[key] for key in wanted})
    assert "--exclude 'typo' matches no tensor" in outcome.stderr


def test_a_pattern_that_is_a_name_matches_only_that_name(tmp_path, convert, out):
    save_file({name: torch.ones(1) for name in ("a[0]", "a0", "b0", "b1")}, tmp_path / "a.safetensors")
    convert("--exclude", "a[0]", "--exclude", "b[0]", source=tmp_path / "a.safetensors")
    assert sorted(load_export(out)) == ["a0", "b1"]


def test_filters_that_select_nothing_are_refused(refusal):
    assert "'blocks' matches no tensor" in refusal(CASE.run, "--include", "gain", "--include", "blocks")
    assert "No tensor" in refusal(CASE.run, "--exclude", "*")


def test_trainable_only(convert, out, refusal):
    assert "does not tell" in refusal(CASE.folder / "truth.safetensors", "--trainable-only")
    convert("--trainable-only")
    assert set(load_export(out)) == {key.split("::")[0] for key in CASE.truth if "::" in key}


def test_tied_once_keeps_the_stored_name(convert, out):
    convert("--tied", "once")
    assert set(CASE.weights) - set(load_export(out)) == {"head.weight"}


def test_an_alias_alone_carries_the_optimizer_state(convert, out):
    convert("--include", "head.weight", "--tied", "once", "--optimizer")
    assert_export_is(out, {key: value for key, value in CASE.truth.items() if key.startswith("head.weight")})


@pytest.mark.parametrize("prefix", ["model", "model."])
def test_strip_prefix_and_rename_reach_the_optimizer_too(prefix, convert, out):
    case = Case.named("lightning-z2")
    convert(
        "--strip-prefix",
        prefix,
        "--rename",
        "blocks.=layers.",
        "--rename",
        "layers.0=first",
        "--optimizer",
        source=case.run,
    )

    def renamed(name):
        return name.removeprefix("model.").replace("blocks.", "layers.").replace("layers.0", "first")

    assert_export_is(out, {renamed(key): value for key, value in case.truth.items()})
    assert "first.1.weight" in json.loads((out / "optimizer.json").read_text())["groups"][0]["parameters"]


@pytest.mark.parametrize("rename", ["blocks.0.=blocks.2.", "head=embed", "gain=", "gain=__metadata__"])
def test_a_renaming_that_collides_is_an_error(rename, refusal):
    assert "--rename" in refusal(CASE.run, "--rename", rename)


def test_shards_are_filled_greedily_and_indexed(convert, out):
    convert("--max-shard-size", "3kB", "--optimizer")
    assert_export_is(out, CASE.truth)
    assert not (out / "model.safetensors").exists()
    sizes = [[value.nbytes for value in load_file(path).values()] for path in sorted(out.glob("model-*"))]
    assert len(sizes) > 3
    assert all(sum(shard) <= 3000 for shard in sizes)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(map(sum, sizes))


def test_one_file_holds_weights_and_optimizer(tmp_path):
    ckptsvc.convert(CASE.run, tmp_path / "a" / "b.safetensors", optimizer=True)
    expected = {
        key.replace("::", "."): value for key, value in CASE.truth.items() if not key.startswith("head.weight::")
    }
    assert_same_tensors(load_file(tmp_path / "a" / "b.safetensors"), expected)
    assert list(tree(tmp_path)) == ["a", "a/b.safetensors"]
    with safe_open(tmp_path / "a" / "b.safetensors", "pt") as file:
        assert file.metadata()["format"] == "pt"


def test_output_is_the_same_to_the_byte_wherever_the_source_lies(copy_of, tmp_path):
    ckptsvc.convert(CASE.run, tmp_path / "a", optimizer=True)
    ckptsvc.convert(copy_of("z2-bf16-everything").step, tmp_path / "b", optimizer=True)
    assert tree(tmp_path / "a") == tree(tmp_path / "b")


def test_a_dry_run_tells_the_size_and_writes_nothing(convert, out):
    planned = json.loads(convert("--dry-run", "--json", "--optimizer").stdout)
    assert list(out.parent.iterdir()) == []
    convert("--optimizer")
    assert planned["files"] == {path.name: path.stat().st_size for path in out.iterdir()}
    assert planned["size"] == sum(planned["files"].values())


def test_the_report(convert, out):
    said = convert().stdout
    assert f"{(out / 'model.safetensors').stat().st_size / 1000:.3g} kB" in said
    assert "--dtype bf16" in said
    assert "6 weights came from a 16-bit copy" in said
    said = convert("--overwrite", source=Case.named("z1-fp32").run).stdout
    assert "bf16" not in said
    assert "16-bit" not in said


def test_no_optimizer_to_export(refusal):
    assert "holds no optimizer state" in refusal(CASE.folder / "truth.safetensors", "--optimizer")


@pytest.mark.parametrize(
    "options",
    [
        ["--dtype", "int8"],
        ["--tied", "both"],
        ["--max-shard-size", "big"],
        ["--max-shard-size", "0"],
        ["--rename", "a"],
        ["--opt"],
    ],
)
def test_wrong_usage_exits_2(options, cli, out):
    outcome = cli("convert", CASE.run, out, *options)
    assert outcome.status == 2
    assert options[-1] in outcome.stderr
    assert not out.exists()


def test_a_new_name_must_be_unicode(cli, out):
    outcome = cli("convert", Case.named("z1-fp32").run, out, "--rename", "head=\udcff")
    assert outcome.status == 2
    assert "not valid Unicode" in outcome.stderr
