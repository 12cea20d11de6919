"""Output appears whole or not at all, and never costs the user a file."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import ckptsvc
from tests.support.cases import Case, assert_export_is, load_export, tree
from tests.support.processes import ROOT, run_command
from tests.support.synthetic import write_run

LLAMA, PLAIN = Case.named("z3-llama"), Case.named("z2-fp16")


def test_nothing_is_replaced_without_overwrite(out, refusal):
    ckptsvc.convert(LLAMA.run, out, max_shard_size=2000)
    before = tree(out)
    assert "--overwrite" in refusal(PLAIN.run)
    assert tree(out) == before


@pytest.mark.parametrize(("first", "second"), [(2000, "5GB"), ("5GB", 2000), (2000, 5000)])
def test_overwrite_leaves_nothing_stale_and_keeps_the_users_files(first, second, out, tmp_path):
    ckptsvc.convert(LLAMA.run, out, optimizer=True, max_shard_size=first)
    mine = {"README.md": b"mine", "tokenizer.json": b"{}", "other.safetensors": b"mine"}
    for name, data in mine.items():
        (out / name).write_bytes(data)
    ckptsvc.convert(PLAIN.run, out, max_shard_size=second, overwrite=True)
    ckptsvc.convert(PLAIN.run, tmp_path / "fresh", max_shard_size=second)
    assert tree(out) == tree(tmp_path / "fresh") | mine


@pytest.mark.parametrize(
    "name", ["model.safetensors", "model-00001-of-00002.safetensors", "config.json", "optimizer.json"]
)
def test_files_that_no_export_wrote_are_never_replaced(name, out, refusal):
    out.mkdir()
    save_file({"mine": torch.ones(1)}, out / name)
    before = tree(out)
    assert name in refusal(LLAMA.run, "--overwrite")
    assert tree(out) == before


def test_one_file(tmp_path):
    path = tmp_path / "a.safetensors"
    ckptsvc.convert(LLAMA.run, path)
    with pytest.raises(ckptsvc.OutputError, match="overwrite=True"):
        ckptsvc.convert(PLAIN.run, path)
    ckptsvc.convert(PLAIN.run, path, overwrite=True)
    assert set(ckptsvc.open(path)) == set(PLAIN.weights)
    save_file({"mine": torch.ones(1)}, path)
    with pytest.raises(ckptsvc.OutputError, match="no export wrote"):
        ckptsvc.convert(PLAIN.run, path, overwrite=True)


def test_an_existing_folder_keeps_its_identity_and_contents(out):
    (out / "logs").mkdir(parents=True)
    inode = out.stat().st_ino
    ckptsvc.convert(PLAIN.run, out)
    assert (out.stat().st_ino, sorted(tree(out))) == (inode, ["logs", "model.safetensors"])


def test_never_onto_its_own_source(copy_of, tmp_path, out):
    case = copy_of("z3-llama")
    (tmp_path / "link").symlink_to(case.run)
    ckptsvc.convert(case.run, out)
    before = tree(tmp_path)
    attempts = [
        (case.run, target) for target in (case.run, case.step, case.step / "a", tmp_path / "link", case.shard(0))
    ]
    attempts += [(out, out), (out, out / "model.safetensors"), (out / "model.safetensors", out), (PLAIN.run, case.step)]
    for source, target in attempts:
        with pytest.raises(ckptsvc.OutputError):
            ckptsvc.convert(source, target, overwrite=True, dtype="bf16")
    assert tree(tmp_path) == before


def test_a_path_that_cannot_be_written(tmp_path, cli):
    (tmp_path / "file").write_text("mine")
    for target in (tmp_path / "file", tmp_path / "file" / "below", tmp_path / ("x" * 300)):
        outcome = cli("convert", PLAIN.run, target, "--overwrite")
        assert (outcome.status, outcome.stderr.count("\n")) == (1, 1)
    assert tree(tmp_path) == {"file": b"mine"}


def test_free_space_is_checked_first(monkeypatch, refusal):
    usage = shutil.disk_usage("/")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "has 1 kB free" in refusal(PLAIN.run)


def test_a_write_that_the_system_refuses_leaves_the_old_export(out):
    ckptsvc.convert(PLAIN.run, out)
    before = tree(out.parent)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"
    finished = run_command("convert", LLAMA.run, out, "--overwrite", before=limit)
    assert (finished.returncode, finished.stderr.count("\n")) == (1, 1)
    assert tree(out.parent) == before


def test_a_disk_that_fills_midway_leaves_nothing(tmp_path, monkeypatch, refusal):
    write_run(tmp_path / "run", [{"w": (2_000_000,)}], 2, 3)
    write = os.pwrite

    def fills(descriptor, data, offset):
        if offset > 3_000_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:700_000], offset)

    monkeypatch.setattr(os, "pwrite", fills)
    assert "No space left" in refusal(tmp_path / "run")


@pytest.mark.parametrize("failing", range(8))
def test_a_commit_that_fails_at_any_rename_restores_the_old_export(failing, out, monkeypatch):
    ckptsvc.convert(LLAMA.run, out, optimizer=True)
    before = tree(out.parent)
    rename, calls = os.rename, iter(range(100))

    def sometimes(source, target):
        if next(calls) == failing:
            raise OSError(errno.EIO, "Input/output error")
        # Whenever a loader would find a model, it finds a whole one.
        assert not (out / "model.safetensors").exists() or len(list(out.glob("[!.]*"))) == 4
        rename(source, target)

    monkeypatch.setattr(os, "rename", sometimes)
    with pytest.raises(ckptsvc.OutputError):
        ckptsvc.convert(LLAMA.run, out, optimizer=True, dtype="bf16", overwrite=True)
    assert tree(out.parent) == before


def test_files_are_synced_before_they_appear(out, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, out.exists())))
    ckptsvc.convert(LLAMA.run, out, optimizer=True)
    assert {(path.stat().st_ino, False) for path in (out, *out.iterdir())} <= set(synced)
    assert synced[-1] == (out.parent.stat().st_ino, True)
    synced.clear()
    ckptsvc.convert(LLAMA.run, out, overwrite=True, fsync=False)
    assert synced == []


def stalled_conversion(out):
    """The real command, held up at its first write until a signal comes."""
    stall = "import os, time\ndef wait(*_):\n print(flush=True); time.sleep(60)\nos.pwrite = wait\n"
    command = [sys.executable, "-c", f"{stall}from ckptsvc.cli import main; main()", "convert", PLAIN.run, out]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  a background shell ignores it
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=ROOT, preexec_fn=restore
    )
    process.stdout.readline()
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing(number, tmp_path):
    process = stalled_conversion(tmp_path / "new" / "out")
    assert len(list(tmp_path.iterdir())) == 1
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + number
    assert tree(tmp_path) == {}


def test_what_a_killed_run_staged_is_swept_but_not_a_live_ones(tmp_path):
    process = stalled_conversion(tmp_path / "a")
    ckptsvc.convert(PLAIN.run, tmp_path / "b")
    assert len(list(tmp_path.glob(".*"))) == 1
    process.kill()
    process.communicate()
    assert not (tmp_path / "a").exists()
    ckptsvc.convert(PLAIN.run, tmp_path / "a", optimizer=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
    assert_export_is(tmp_path / "a", PLAIN.truth)


def test_an_export_that_appears_meanwhile_is_not_replaced(out):
    def race(done, total):
        if not out.exists():
            ckptsvc.convert(PLAIN.run, out)

    with pytest.raises(ckptsvc.OutputError, match="overwrite=True"):
        ckptsvc.convert(LLAMA.run, out, progress=race)
    assert set(load_export(out)) == set(PLAIN.weights)
