"""Publishing on a disk when renames fail, files vanish, locks do not reach, or the writer is killed."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import ckptsvc
from ckptsvc import OutputError
from ckptsvc.storage import disk_transaction, staging
from ckptsvc.storage.disk_transaction import DiskTransaction
from ckptsvc.storage.resumable import ResumableFile
from ckptsvc.storage.transaction import JOURNAL, Journal, signals_deferred
from tests.support.cases import Case, assert_export_is, tree
from tests.support.processes import ROOT, run_command

LLAMA, PLAIN = Case.named("z3-llama"), Case.named("z2-fp16")
OLD = {"a": b"old a", "b": b"old b"}
NO_LOCKS = "import fcntl; fcntl.flock = lambda *_: None\n"
ANOTHER_MACHINE = "from ckptsvc.storage import staging; staging._machine = lambda _: 'elsewhere'\n"
FILE_BY_FILE = "from ckptsvc.storage import disk_transaction as d; d.mounts.may_be_fuse = lambda _: True\n"
KILL_AT = """
import itertools, os, signal
turns = itertools.count()
def or_die(real):
    return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(turns) == {turn} else real(*a, **k)
os.{call} = or_die(os.{call})
"""
PAUSE_AFTER_THE_FIRST_FILE = """
import itertools, os, signal
turns, fsync = itertools.count(), os.fsync
os.fsync = lambda descriptor: next(turns) == 0 and os.kill(os.getpid(), signal.SIGSTOP) or fsync(descriptor)
"""
COMMANDS = {
    "convert": lambda out: ["convert", LLAMA.run, out, "--max-shard-size", "20kB"],
    "get": lambda out: ["get", LLAMA.run, "lm_head.weight", out / "head.safetensors"],
    "reshard": lambda out: ["reshard", LLAMA.run, out, "--world-size", 2, "--stage", 2],
}


def killed(words, call, turn, before=""):
    """Whether the command reached this call, where it got SIGKILL."""
    finished = run_command(*words, before=before + KILL_AT.format(call=call, turn=turn))
    assert finished.returncode in (0, -signal.SIGKILL), finished.stderr
    return finished.returncode != 0


@pytest.fixture
def paused():
    """Starts a command, and returns it once it has staged one file and stopped itself."""
    processes = []

    def start(words, before=""):
        code = f"{before}{PAUSE_AFTER_THE_FIRST_FILE}from ckptsvc.cli import main; main()"
        command = [sys.executable, "-c", code, *map(str, words)]
        processes.append(subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True))
        assert os.WIFSTOPPED(os.waitpid(processes[-1].pid, os.WUNTRACED)[1])
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def resumed(process):
    process.send_signal(signal.SIGCONT)
    return process.wait(), process.stderr.read()


@pytest.mark.parametrize("first_is", ["", ANOTHER_MACHINE], ids=["here", "elsewhere"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_live_staging_survives_a_writer_that_cannot_see_its_lock(command, first_is, paused, tmp_path, cli):
    first = paused(COMMANDS[command](tmp_path / "a"), first_is + NO_LOCKS)
    assert run_command(*COMMANDS[command](tmp_path / "b"), before=NO_LOCKS).returncode == 0
    assert resumed(first)[0] == 0
    assert tree(tmp_path / "a") == tree(tmp_path / "b")
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_the_lock_protects_a_writer_in_another_container(paused, tmp_path, monkeypatch):
    first = paused(COMMANDS["convert"](tmp_path / "a"))
    monkeypatch.setattr(staging, "_start_time", lambda pid: "0" if pid == os.getpid() else None)
    ckptsvc.convert(PLAIN.run, tmp_path / "b")
    assert resumed(first)[0] == 0


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 5)])
@pytest.mark.parametrize("command", COMMANDS)
def test_nothing_is_published_if_a_staged_file_was_lost(command, damage, paused, tmp_path, out):
    process = paused(COMMANDS[command](out))
    damage(next(path for path in tmp_path.glob(".*/new/**/*") if path.is_file()))
    status, error = resumed(process)
    assert (status, "files were lost" in error, tree(tmp_path)) == (1, True, {})


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_file_that_a_rename_loses_is_an_error(command, exists, cli, out, monkeypatch):
    def losing(real):
        def rename(source, target):
            real(source, target)
            for path in [path for path in out.rglob("*") if path.suffix in (".pt", ".safetensors")]:
                if ".ckptsvc" not in str(path):
                    return path.unlink()

        return rename

    if exists:
        out.mkdir()
    monkeypatch.setattr(os, "rename", losing(os.rename))
    monkeypatch.setattr(os, "replace", losing(os.replace))
    outcome = cli(*COMMANDS[command](out))
    assert (outcome.status, "lost files" in outcome.stderr) == (1, True)
    assert list(out.parent.rglob("*")) == ([out] if exists else [])


def test_a_download_is_checked_too(tmp_path):
    with ResumableFile(str(tmp_path / "a")) as download:
        download.restart(0, "version")
        download.write(bytes(100_000))
        os.truncate(tmp_path / "a.part", 10)
        with pytest.raises(OutputError, match="has 10 of 100,000 bytes"):
            download.publish(overwrite=False)
        download.restart(5, "version")
        (tmp_path / "a").write_text("written meanwhile")
        with pytest.raises(OutputError, match="exists"):
            download.publish(overwrite=False)
    assert (tmp_path / "a").read_text() == "written meanwhile"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_rerun_may_use_the_space_of_a_killed_run_in_any_ancestor(command, tmp_path, cli, monkeypatch):
    out = tmp_path / "models" / "deep" / "a"
    assert killed(COMMANDS[command](out), "rename", 0)
    out.parent.mkdir(parents=True, exist_ok=True)
    (left,) = tmp_path.glob(".*")
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0 if left.exists() else 10**9))
    if command == "convert":
        assert (cli(*COMMANDS[command](out), "--dry-run").status, left.exists()) == (0, True)
    assert cli(*COMMANDS[command](out)).status == 0
    assert os.listdir(tmp_path) == ["models"]


def test_another_machines_staging_is_named_and_goes_after_a_day(tmp_path, out, refusal, monkeypatch):
    assert killed(COMMANDS["convert"](out), "rename", 0, ANOTHER_MACHINE)
    (left,) = tmp_path.glob(".*")
    usage = shutil.disk_usage(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
        assert str(left) in refusal(PLAIN.run)
    for path in (left, *left.rglob("*")):
        os.utime(path, (time.time() - 25 * 3600,) * 2)
    ckptsvc.convert(PLAIN.run, out)
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("machine", ["", ANOTHER_MACHINE], ids=["here", "elsewhere"])
def test_overwrite_works_after_a_kill_at_any_rename(machine, tmp_path):
    ckptsvc.convert(LLAMA.run, tmp_path / "old", dtype="bf16")
    ckptsvc.convert(LLAMA.run, tmp_path / "expected", dtype="fp16")
    for turn in itertools.count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(turn))
        if not killed([*COMMANDS["convert"](out), "--overwrite"], "rename", turn, machine):
            break
        assert turn == 0 or not {"model.safetensors", "model.safetensors.index.json"} & set(os.listdir(out))
        if not machine:  # any run puts the old export back
            with pytest.raises(OutputError, match="overwrite"):
                ckptsvc.convert(LLAMA.run, out)
            assert tree(out) == tree(tmp_path / "old")
        ckptsvc.convert(LLAMA.run, out, dtype="fp16", overwrite=True)
        visible = {name: data for name, data in tree(out).items() if not (machine and "-staging-" in name)}
        assert visible == tree(tmp_path / "expected")
    assert turn == 6


def test_a_kill_after_the_last_rename_keeps_the_new_export(out):
    ckptsvc.convert(LLAMA.run, out, dtype="bf16")
    assert killed([*COMMANDS["convert"](out), "--optimizer", "--overwrite"], "unlink", 0)
    ckptsvc.convert(PLAIN.run, out / "other.safetensors")
    (out / "other.safetensors").unlink()
    assert not list(out.glob(".*"))
    assert_export_is(out, LLAMA.truth)


def test_a_commit_is_not_undone_once_the_user_has_repaired_the_folder(out, tmp_path):
    ckptsvc.convert(LLAMA.run, out, dtype="bf16")
    assert killed([*COMMANDS["convert"](out), "--overwrite"], "rename", 4)
    ckptsvc.convert(LLAMA.run, tmp_path / "good", max_shard_size="20kB")
    shutil.copytree(tmp_path / "good", out, dirs_exist_ok=True)
    disk_transaction.clean_up(str(out))
    assert tree(out).items() >= tree(tmp_path / "good").items()
    assert not (out / "model.safetensors").exists()


@pytest.mark.parametrize("machine", ["", ANOTHER_MACHINE], ids=["here", "elsewhere"])
@pytest.mark.parametrize("turn", [1, 4])
def test_reshard_runs_again_after_a_kill_between_renames(turn, machine, cli, out, tmp_path):
    assert killed(COMMANDS["reshard"](out), "rename", turn, machine + FILE_BY_FILE)
    assert not (out / "latest").exists()
    for folder in (out, tmp_path / "expected"):
        assert cli(*COMMANDS["reshard"](folder)).status == 0
    assert tree(out) == tree(tmp_path / "expected")


@pytest.mark.parametrize("text", ['{"staging": ".ckptsvc-staging-a", "old": ["../x"], "new": {}}', '{"stag', "[]"])
def test_a_malformed_journal_is_ignored(text, tmp_path):
    (tmp_path / JOURNAL).write_text(text)
    assert Journal.read(str(tmp_path)) is None


def replace_while_renames_fail(folder, failing, monkeypatch):
    for name, data in OLD.items():
        (folder / name).write_bytes(data)
    rename, turns = os.rename, itertools.count()

    def unreliable(*paths):
        if next(turns) in failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        rename(*paths)

    def replace():
        with DiskTransaction(str(folder), list(OLD), durable=False) as transaction:
            for name in OLD:
                transaction.write(name, b"new")
            transaction.commit(lambda: list(OLD))

    monkeypatch.setattr(os, "rename", unreliable)
    with pytest.raises(OutputError) as caught:
        replace()
    return str(caught.value)


@pytest.mark.parametrize("turn", range(4))
def test_a_failed_move_puts_the_old_files_back(turn, tmp_path, monkeypatch):
    replace_while_renames_fail(tmp_path, [turn], monkeypatch)
    assert tree(tmp_path) == OLD


def test_old_files_that_cannot_be_put_back_are_kept(tmp_path, monkeypatch):
    message = replace_while_renames_fail(tmp_path, range(3, 99), monkeypatch)
    (old,) = tmp_path.glob(".*/old")
    assert (tree(old), str(old) in message) == (OLD, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_waits_for_the_commit(number):
    events = []
    before = signal.signal(number, lambda *_: events.append("signal"))
    try:
        with signals_deferred():
            signal.raise_signal(number)
            events.append("commit")
    finally:
        signal.signal(number, before)
    assert events == ["commit", "signal"]
