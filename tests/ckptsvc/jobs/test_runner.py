"""Workers that are killed after publishing and before their success is recorded, and very large jobs."""

import contextlib
import os
import signal
import subprocess

import pytest
from starlette.testclient import TestClient

from ckptsvc.jobs.database import Database
from ckptsvc.jobs.model import Item, Result
from ckptsvc.jobs.outputs import OutputRoot
from ckptsvc.jobs.runner import Runner
from ckptsvc.jobs.worker import WorkerSettings
from ckptsvc.options import ExportOptions
from ckptsvc.service.app import create_app
from ckptsvc.service.settings import Settings
from tests.support.cases import Case, tree
from tests.support.processes import eventually

STEP = str(Case.named("z3-llama").step)
HALT_AFTER_COMMIT = """
import os, signal
rename = os.rename

def rename_and_halt(*paths):
    rename(*paths)
    open(os.path.dirname(__file__) + f"/halted-{os.getpid()}", "w").close()
    signal.pause()

os.rename = rename_and_halt
"""


@pytest.fixture
def database(tmp_path):
    with contextlib.closing(Database(str(tmp_path / "data"))) as database:
        yield database


@contextlib.contextmanager
def running(database, root):
    runner = Runner(database, WorkerSettings(), workers=1, on_end=lambda _: None, discard=OutputRoot(str(root)).discard)
    runner.start()
    try:
        yield runner
    finally:
        runner.stop()


def add_job(database, root, id="job", count=1):
    items = [Item(str(n), "step", STEP, str(root / id / str(n))) for n in range(count)]
    database.add(id, ExportOptions(optimizer=True), str(root / id), items, None)


def test_a_worker_killed_after_its_commit_leaves_nothing_to_a_cancelled_job(database, tmp_path, out, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(HALT_AFTER_COMMIT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    add_job(database, out)
    with running(database, out) as runner:
        (mark,) = eventually(lambda: list(tmp_path.glob("halted-*")))
        assert (out / "job" / "0" / "model.safetensors").exists()
        runner.cancel("job")
        os.kill(int(mark.name.partition("-")[2]), signal.SIGKILL)
        assert runner.wait("job", 60)
        assert (runner.job("job").state, tree(out)) == ("cancelled", {"job": False})


def test_output_that_a_dead_servers_worker_publishes_late_is_removed(tmp_path, out):
    with contextlib.closing(Database(str(tmp_path / "data"))) as former:
        add_job(former, out)
        assert (former.has_former_workers(), former.claim().item.key) == (False, "0")
        late = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[former.workers_lock])
    with contextlib.closing(Database(str(tmp_path / "data"))) as database, running(database, out) as runner:
        with late:
            runner.cancel("job")
            assert not runner.wait("job", 0.2)
            for name in ("model.safetensors", "config.json", "additional_chat_templates/a.jinja", "notes.txt"):
                (path := out / "job" / "0" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_text("text")
        assert runner.wait("job", 60)
        assert (runner.job("job").state, tree(out / "job" / "0")) == ("cancelled", {"notes.txt": b"text"})


def test_a_model_that_was_already_in_the_output_folder_is_kept(database, out):
    (out / "job" / "0").mkdir(parents=True)
    (out / "job" / "0" / "model.safetensors").write_text("mine")
    add_job(database, out)
    with running(database, out) as runner:
        assert runner.wait("job", 60)
        assert runner.job("job").items[0].result.code == "output_exists"
    assert tree(out / "job" / "0") == {"model.safetensors": b"mine"}


def test_an_items_bookkeeping_does_not_grow_with_its_job(tmp_path, out):
    def steps_of_sqlite(count):
        with contextlib.closing(Database(str(tmp_path / str(count)))) as database:
            add_job(database, out, count=count)
            steps = []
            database._writer.set_progress_handler(lambda: steps.append(1), 1)
            database.end(database.claim(), "succeeded", Result())
            return len(steps)

    assert steps_of_sqlite(2000) < 1.5 * steps_of_sqlite(10)


def test_a_page_of_jobs_holds_a_bounded_number_of_items(tmp_path, out):
    with contextlib.closing(Database(str(tmp_path))) as database:
        for id, count in (("a", 1), ("b", 5001), ("c", 5000)):
            add_job(database, out, id, count)
            database.cancel(id)
    with TestClient(create_app(Settings(roots=[STEP], data_dir=str(tmp_path))), base_url="http://localhost") as client:
        first = client.get("/v1/jobs").json()
        second = client.get("/v1/jobs", params={"page_token": first["next_page_token"]}).json()
    assert [[job["id"] for job in page["items"]] for page in (first, second)] == [["c"], ["b", "a"]]
    assert second["next_page_token"] == ""
