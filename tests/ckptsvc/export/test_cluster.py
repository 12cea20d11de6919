"""Exports by a real Dask scheduler and worker processes, all on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import dask
import distributed
import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptsvc
from ckptsvc.storage import Store, disk
from tests.support.brake import Brake
from tests.support.buckets import s3_server
from tests.support.cases import Case, tree
from tests.support.processes import ROOT, bytes_read, eventually, run_command, serving
from tests.support.synthetic import write_run

DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    brake, meeting = Brake(folder / "brake"), folder / "scheduler.json"
    with contextlib.ExitStack() as stack:
        s3 = stack.enter_context(s3_server())
        env = os.environ | brake.env | s3.env | {"DASK_TEMPORARY_DIRECTORY": str(folder)}
        for words in (["scheduler", "--port", "0"], *[["worker", "--no-nanny", "--nthreads", "1"]] * 2):
            command = [*DASK, *words, *LOOPBACK, "--scheduler-file", meeting]
            stack.callback(stack.enter_context(subprocess.Popen(command, env=env, cwd=ROOT)).kill)
        text = eventually(lambda: meeting.exists() and meeting.read_text().endswith("}") and meeting.read_text())
        with distributed.Client(address := json.loads(text)["address"], set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield SimpleNamespace(address=address, brake=brake, s3=s3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    write_run(run, [{"a": (1001, 997), "b": (7,)}, {"c": (900_001,)}], 3, 3, frozen={"f": (300_000,)})
    return run


def test_workers_merge_and_average_as_a_local_run_does(cluster, tmp_path):
    case = Case.named("hf-trainer-lora-z3")
    for name, scheduler in (("local", None), ("cluster", cluster.address)):
        options = {"merge_lora": True, "base": case.folder / "tiny-base", "scheduler": scheduler}
        ckptsvc.average([case.run, case.run], tmp_path / name, **options)
    assert tree(tmp_path / "cluster") == tree(tmp_path / "local")


@pytest.mark.parametrize("name", ["z2-bf16-everything", "hf-trainer-z3", "z2-moe"])
def test_output_and_report_are_those_of_a_local_run(name, cluster, tmp_path):
    options = {"optimizer": True, "dtype": "fp16", "max_shard_size": "9kB"}
    local = ckptsvc.convert(Case.named(name).run, tmp_path / "local", **options)
    spread = ckptsvc.convert(Case.named(name).run, tmp_path / "spread", scheduler=cluster.address, **options)
    assert tree(tmp_path / "spread") == tree(tmp_path / "local")
    assert replace(spread, output="") == replace(local, output="")


@pytest.mark.parametrize("options", [{"world_size": 2, "stage": 2}, {"to": "dcp"}])
def test_reshard_writes_what_it_does_locally(options, cluster, run, tmp_path):
    ckptsvc.reshard(run, tmp_path / "local", **options)
    ckptsvc.reshard(run, tmp_path / "spread", scheduler=cluster.address, **options)
    assert tree(tmp_path / "spread") == tree(tmp_path / "local")


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes through /proc")
def test_data_does_not_pass_through_the_caller(cluster, run, tmp_path):
    ckptsvc.convert(run, tmp_path / "warm", scheduler=cluster.address, include="b")
    before = bytes_read()
    report = ckptsvc.convert(run, tmp_path / "out", scheduler=cluster.address, optimizer=True)
    assert bytes_read() - before < report.size / 20
    assert report.unchecked_bytes == 0


def test_a_fault_in_a_storage_that_many_tasks_share_is_found(cluster, tmp_path, refusal):
    write_run(tmp_path / "run", [{"w": (2_000_000,)}], 1, 2)
    (fragment,) = ckptsvc.open(tmp_path / "run").describe("w").fragments["weight"]
    with (tmp_path / "run" / "global_step3" / fragment.file).open("r+b") as file:
        file.seek(fragment.offset + 5_000_000)
        file.write(b"oops")
    assert "checksum" in refusal(tmp_path / "run", "--scheduler", cluster.address)


@pytest.fixture
def other_inodes(monkeypatch):
    """This process sees other inode numbers than the workers, as on a mount of its own."""

    def shifted(ask):
        def answer(*arguments, **keywords):
            status = ask(*arguments, **keywords)
            fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
            return SimpleNamespace(**fields | {"st_ino": status.st_ino + 1})

        return answer

    monkeypatch.setattr(
        disk, "os", SimpleNamespace(**vars(os) | {"stat": shifted(os.stat), "fstat": shifted(os.fstat)})
    )


@pytest.mark.usefixtures("other_inodes")
def test_workers_may_see_other_inode_numbers_and_a_replaced_file_still_shows(cluster, copy_of, tmp_path, out):
    run = copy_of("z2-fp16").run
    ckptsvc.convert(run, tmp_path / "local")
    ckptsvc.convert(run, tmp_path / "spread", scheduler=cluster.address)
    assert tree(tmp_path / "spread") == tree(tmp_path / "local")
    shard = next(run.rglob("*optim_states.pt"))
    twins = [shutil.copy2(shard, tmp_path / "twin")]  # of the same size and time
    with pytest.raises(ckptsvc.DamagedCheckpoint, match="changed"):
        ckptsvc.convert(run, out, scheduler=cluster.address, progress=lambda *_: twins and twins.pop().replace(shard))
    assert not out.exists()


def test_a_worker_follows_no_swapped_link_out_of_the_roots(tmp_path):
    (tmp_path / "root").mkdir()
    (inside := tmp_path / "root" / "data").write_bytes(b"data")
    store = Store([str(inside.parent)])
    file = store.file(str(inside))
    inside.symlink_to(inside.rename(tmp_path / "outside"))
    with store.for_another_machine().reader() as reader, pytest.raises(ckptsvc.AccessDenied):
        reader.read(file, 0, 4)


def test_from_bucket_to_bucket(cluster, run, out, monkeypatch):
    for name, value in cluster.s3.env.items():
        monkeypatch.setenv(name, value)
    url = cluster.s3.upload(run, cluster.s3.new_bucket() + "/run")
    ckptsvc.convert(url, url + "-model", scheduler=cluster.address, max_shard_size="4MB")
    ckptsvc.convert(run, out, max_shard_size="4MB")
    assert cluster.s3.tree(url + "-model") == tree(out)


def test_workers_of_another_release_are_refused(cluster, run, refusal, monkeypatch):
    monkeypatch.setattr("ckptsvc.export.cluster.__version__", "0.0.1")
    assert "not 0.0.1" in refusal(run, "--scheduler", cluster.address)


@pytest.mark.filterwarnings("error:Sending large graph")
def test_a_plan_with_many_tensors_makes_a_small_graph(cluster, tmp_path, out):
    save_file(
        {f"model.layers.{n}.mlp.up_proj.weight": np.zeros(1) for n in range(1000)}, tmp_path / "model.safetensors"
    )
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "80kB"}):
        assert ckptsvc.convert(tmp_path / "model.safetensors", out, scheduler=cluster.address).tensor_count == 1000


def test_a_stopped_export_stops_its_workers_uploads(cluster, tmp_path, monkeypatch):
    for name, value in cluster.s3.env.items():
        monkeypatch.setenv(name, value)
    write_run(tmp_path, [{"w": (2_500_000,)}], 1, 2)
    url, begun, stopped = cluster.s3.new_bucket(), threading.Event(), threading.Event()

    def hold_the_upload(method, _, query):
        if method == "POST" and query.startswith("uploads"):
            begun.set()
            stopped.wait(60)

    def stop_once_begun(*_):
        if begun.is_set():
            raise KeyboardInterrupt

    monkeypatch.setattr(cluster.s3, "intercept", hold_the_upload)
    with pytest.raises(KeyboardInterrupt):
        ckptsvc.convert(tmp_path, url + "/model", scheduler=cluster.address, progress=stop_once_begun)
    with distributed.Client(cluster.address, set_as_default=False) as client:

        def states():
            found = client.run(lambda dask_worker: [task.state for task in dask_worker.state.executing])
            return [state for of_worker in found.values() for state in of_worker]

        eventually(lambda: states() == ["cancelled"])
        stopped.set()
        eventually(lambda: not states())
    assert (cluster.s3.tree(url), cluster.s3.api.list_multipart_uploads(Bucket=url[5:]).get("Uploads", [])) == ({}, [])


@pytest.mark.parametrize("frozen", ["process", "task"])
def test_a_frozen_worker_hangs_nothing_and_spoils_nothing_when_it_wakes(frozen, cluster, run, out, monkeypatch):
    monkeypatch.setenv("CKPTSVC_WORKER_SILENCE_SECONDS", "5")
    ckptsvc.convert(run, out / "local", to="torch")

    def hold_writes(on):
        pwrite = os.__dict__.setdefault("real_pwrite", os.pwrite)
        os.__dict__.setdefault("awake", threading.Event()).clear() if on else os.awake.set()
        os.pwrite = (lambda *words: os.awake.wait(120) and pwrite(*words)) if on else pwrite

    with distributed.Client(cluster.address, set_as_default=False) as client, contextlib.ExitStack() as thaw:
        worker, pid = client.run(os.getpid).popitem()
        if frozen == "process":
            os.kill(pid, signal.SIGSTOP)
            thaw.callback(os.kill, pid, signal.SIGCONT)
        else:
            client.run(hold_writes, True, workers=[worker])
            thaw.callback(client.run, hold_writes, False, workers=[worker])
        ckptsvc.convert(run, out / "spread", to="torch", scheduler=cluster.address)
        thaw.close()
        eventually(lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.executing)).values()))
    assert tree(out / "spread") == tree(out / "local")


def test_a_cluster_that_is_all_frozen_is_an_error(cluster, run, refusal, monkeypatch):
    monkeypatch.setenv("CKPTSVC_WORKER_SILENCE_SECONDS", "2")
    cluster.brake.apply()
    try:
        assert "No Dask worker has made progress" in refusal(run, "--scheduler", cluster.address)
    finally:
        cluster.brake.release()


def test_a_cluster_resumes_an_interrupted_conversion(cluster, run, out, monkeypatch):
    def stop_once_two_are_finished(*_):
        if len(list(out.glob(".ckptsvc*/finished-*/*"))) > 1:
            raise KeyboardInterrupt

    monkeypatch.setattr("ckptsvc.export.resuming._SMALLEST_BYTES", 0)
    options = {"max_shard_size": "4MB", "optimizer": True}
    local = ckptsvc.convert(run, out / "local", **options)
    with pytest.raises(KeyboardInterrupt):
        ckptsvc.convert(run, out / "spread", scheduler=cluster.address, progress=stop_once_two_are_finished, **options)
    finished = [json.loads(path.read_text()) for path in out.glob(".ckptsvc*/finished-*/*")]
    spread = ckptsvc.convert(run, out / "spread", scheduler=cluster.address, **options)
    assert [(out / "spread" / f["name"]).stat().st_mtime_ns - f["version"] for f in finished] == [0, 0]
    assert (tree(out / "spread"), spread.checked_bytes) == (tree(out / "local"), local.checked_bytes)


def test_an_absent_scheduler_or_extra_is_one_clear_line(run, out, refusal, cli, monkeypatch):
    assert cli("convert", run, out, "--scheduler", "").status == 2
    with dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        assert "No Dask scheduler" in refusal(run, "--scheduler", f"tcp://127.0.0.1:{_closed_port()}")
    monkeypatch.setitem(sys.modules, "distributed", None)
    for command in ("convert", "batch"):
        without = cli(command, run, out, "--scheduler", "tcp://127.0.0.1:1")
        assert (without.status, without.stderr.count("\n"), "`cluster`" in without.stderr) == (2, 1, True)


def _closed_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_batch_and_serve_go_through_the_cluster_and_outlive_a_worker(cluster, run, tmp_path, out):
    """Only Dask's workers have the brake, so what it holds is theirs."""
    ckptsvc.convert(run, out, optimizer=True)
    cluster.brake.apply()
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(
            run_command, "batch", run, tmp_path / "batch", "--optimizer", "--scheduler", cluster.address
        )
        os.kill(cluster.brake.held(2)[0], signal.SIGKILL)
        cluster.brake.release()
    assert batch.result().returncode == 0, batch.result().stderr
    assert tree(tmp_path / "batch" / "global_step3") == tree(out)

    cluster.brake.apply()
    with serving(run, "--scheduler", cluster.address) as http, ckptsvc.Client(str(http.base_url)) as client:
        job = client.submit(pattern="*", optimizer=True)
        cluster.brake.held()
        cluster.brake.release()
        assert tree(tmp_path / client.wait(job)["items"][0]["output"]) == tree(out)
