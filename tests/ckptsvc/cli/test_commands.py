import json
import os
import pty
import subprocess

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support.cases import Case, assert_same_tensors
from tests.support.processes import COMMAND, ROOT, run_command

CASE = Case.named("z3-bf16-everything")


def test_inspect(cli):
    said = cli("inspect", CASE.run).stdout
    assert f"{CASE.step} (named by `latest`)" in said
    assert "stage 3, 3 ranks, bf16" in said
    assert "tied to embed.weight" in said
    assert all(f"\n{name} " in said for name in CASE.weights)


def test_inspect_as_json(cli):
    found = json.loads(cli("inspect", CASE.run, "--json").stdout)
    assert (found["step"], found["stage"], found["world_size"], found["states"]) == (3, 3, 3, ["exp_avg", "exp_avg_sq"])
    assert {row["name"]: row["shape"] for row in found["parameters"]} == {
        n: list(w.shape) for n, w in CASE.weights.items()
    }


def test_the_fragment_map_points_at_the_true_bytes(cli):
    fragments = json.loads(cli("inspect", CASE.run, "--json", "head.weight").stdout)["fragments"]["exp_avg"]
    assert [fragment["rank"] for fragment in fragments] == [0, 1, 2]
    joined = b"".join(
        (CASE.step / f["file"]).read_bytes()[f["offset"] :][: 4 * (f["stop"] - f["start"])] for f in fragments
    )
    assert joined == CASE.truth["head.weight::exp_avg"].numpy().tobytes()
    assert str(fragments[2]["offset"]) in cli("inspect", CASE.run, "head.weight").stdout


def test_get(cli, tmp_path):
    path = tmp_path / "head.safetensors"
    assert cli("get", CASE.run, "head.weight", path).status == 0
    states = {state: CASE.truth[f"head.weight::{state}"] for state in ("exp_avg", "exp_avg_sq")}
    assert_same_tensors(load_file(path), {"weight": CASE.truth["head.weight"], **states})
    with safe_open(path, "pt") as file:
        assert file.metadata()["step"] == "3"
        assert json.loads(file.metadata()["hyperparameters"])["lr"] == 0.01
    assert cli("get", CASE.run, "head.weight", path).status == 1
    cli("get", CASE.run, "head.weight", path, "--overwrite", "--rows", "2:5", "--state", "weight", "--dtype", "bf16")
    assert_same_tensors(load_file(path), {"weight": CASE.truth["head.weight"][2:5].bfloat16()})


def test_an_unknown_name_gets_a_suggestion_and_a_code(cli, tmp_path):
    outcome = cli("get", CASE.run, "head.wieght", tmp_path / "a.safetensors", "--json")
    assert (outcome.status, json.loads(outcome.stdout)["error"]["code"]) == (1, "parameter_not_found")
    assert "Did you mean head.weight" in outcome.stderr


@pytest.mark.parametrize(
    "words", [[], ["nonsense"], ["convert"], ["get", CASE.run, "gain", "a.npy"], ["serve", ".", "--port", -1]]
)
def test_wrong_usage_exits_2(words, cli):
    assert cli(*words).status == 2


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["covert", CASE.run, "out"], "Did you mean convert?"),
        (["--json", "inspect", CASE.run], "Begin with one of: inspect,"),
        (["convert", CASE.run], "required: OUT. See `ckptsvc convert --help`."),
        (["convert", CASE.run, "out", "--dtyp", "bf16"], "Did you mean --dtype?"),
        (["convert", CASE.run, "out", "--max_shard_size=1GB"], "Did you mean --max-shard-size?"),
        (["get", CASE.run, "gain", "a.safetensors", "--rows", "-3:"], "--rows=VALUE"),
        (["convert", "", "out"], "A path is empty"),
        (["convert", CASE.run, "out", "--assets-from", ""], "A path is empty"),
        (["convert", CASE.run, "-"], "cannot go to stdout"),
        (["convert", CASE.run, "pytorch_model.bin"], "ends in .safetensors"),
    ],
)
def test_a_typo_gets_one_line_of_advice_and_writes_nothing(words, advice, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = cli(*words, "--json")
    assert (outcome.status, outcome.stderr.count("\n")) == (2, 1)
    assert advice in outcome.stderr
    assert json.loads(outcome.stdout)["error"]["code"] == "invalid_argument"
    assert not list(tmp_path.iterdir())


def test_a_folder_may_be_named_like_a_file(cli, tmp_path):
    assert cli("convert", CASE.run, f"{tmp_path}/v1.pt/").status == 0
    assert cli("convert", CASE.run, tmp_path / "v1.pt", "--overwrite").status == 0


@pytest.mark.parametrize(("words", "shown"), [(["help"], "commands:"), (["help", "get"], "--rows A:B")])
def test_help_is_a_command_too(words, shown, cli):
    outcome = cli(*words)
    assert outcome.status == 0
    assert shown in outcome.stdout


@pytest.mark.parametrize(("words", "status"), [(["inspect", CASE.run, "--json"], 1), (["diff", CASE.run, CASE.run], 2)])
def test_a_full_stdout_is_a_failure_without_a_traceback(words, status):
    finished = run_command(*words, before="import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 1)")
    assert (finished.returncode, finished.stderr.count("\n")) == (status, 1)
    assert "No space left" in finished.stderr


def test_a_bug_in_diff_is_not_taken_for_a_difference(cli, monkeypatch):
    monkeypatch.setattr("ckptsvc.inspection.diff", None)
    outcome = cli("diff", CASE.run, CASE.run)
    assert outcome.status == 2
    assert "Traceback" in outcome.stderr
    assert "a bug in ckptsvc" in outcome.stderr


def test_control_characters_in_names_are_escaped(cli, tmp_path):
    save_file({"a\x1b[2J\nb": torch.ones(1)}, tmp_path / "model.safetensors")
    assert "a\\x1b[2J\\nb" in cli("inspect", tmp_path).stdout


@pytest.mark.parametrize(
    ("name", "unwanted"), [("z3-fp32", ["numpy"]), ("z2-client-state", ["numpy"]), ("z0-bf16", [])]
)
def test_a_conversion_imports_only_what_it_uses(name, unwanted, out):
    unwanted = [*unwanted, "torch", "deepspeed", "pydantic", "fastapi", "rich", "ml_dtypes"]
    blocked = f"import sys; sys.modules.update(dict.fromkeys({unwanted}))"
    finished = run_command("convert", Case.named(name).run, out, "--optimizer", before=blocked)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "\x1b" not in finished.stdout


def test_a_terminal_gets_a_progress_bar(out):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(
        [*COMMAND, "convert", CASE.run, out],
        stdout=subprocess.DEVNULL,
        stderr=theirs,
        env=environment,
        cwd=ROOT,
        check=True,
    )
    assert b"Converting" in os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
