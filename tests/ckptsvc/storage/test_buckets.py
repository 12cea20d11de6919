"""Buckets as source, destination and served root, against an S3 server on loopback."""

import itertools
import json
import os
import random
import socket
import subprocess
import threading
import time
from collections import Counter
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import obstore
import pytest
import torch
from safetensors.torch import save_file

import ckptsvc
from ckptsvc.storage import Store, bucket, bucket_connection
from ckptsvc.storage.transaction import JOURNAL
from tests.support.buckets import s3_server
from tests.support.cases import Case, assert_export_is, assert_same_tensors, load_export, tree
from tests.support.processes import COMMAND, ROOT, run_command, serving
from tests.support.synthetic import write_run

LLAMA, PLAIN = Case.named("z3-llama"), Case.named("z2-fp16")
SHAPES = {"bulk": (3000, 1000), "middle": (500, 400), **{f"small{n}": (100,) for n in range(100)}}


@pytest.fixture(scope="module")
def server():
    with s3_server() as s3:
        yield s3


@pytest.fixture
def s3(server, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(server, "intercept", lambda *_: None)
    server.requests.clear()
    return server


@pytest.fixture(scope="module")
def large(server, tmp_path_factory):
    run = tmp_path_factory.mktemp("large")
    return run, write_run(run, [SHAPES], 2, 3), server.upload(run, server.new_bucket() + "/run")


@pytest.mark.parametrize("name", ["z2-bf16-everything", "z0-bf16", "hf-trainer-z3"])
def test_a_bucket_as_source(name, s3, out):
    url = s3.upload(Case.named(name).run, s3.new_bucket() + "/my runs/50% é")
    ckptsvc.convert(url + "/", out, optimizer=True)
    assert_export_is(out, Case.named(name).truth)


@pytest.mark.parametrize("options", [{"world_size": 2, "stage": 2}, {"to": "dcp"}])
def test_reshard_from_bucket_to_bucket(options, s3, large, out):
    ckptsvc.reshard(large[0], out, **options)
    url = ckptsvc.reshard(large[2], s3.new_bucket() + "/new", **options).output
    assert s3.tree(url) == {name: data for name, data in tree(out).items() if data is not False}
    with pytest.raises(ckptsvc.OutputError, match="not an empty folder"):
        ckptsvc.reshard(large[2], url, **options)


def test_an_average_reads_a_bucket_in_requests_as_large_as_a_plain_conversions(s3, large, tmp_path):
    _, _, url = large
    ckptsvc.convert(url, tmp_path / "plain", dtype="bf16")
    plain = len(s3.requests)
    ckptsvc.average([url, url], tmp_path / "mean", dtype="bf16")
    assert_same_tensors(load_export(tmp_path / "mean"), load_export(tmp_path / "plain"))
    assert len(s3.requests) - plain <= 3 * plain


def test_google_storage_speaks_the_same_protocol(s3, out):
    url = s3.upload(PLAIN.run, s3.new_bucket()).replace("s3://", "gs://")
    ckptsvc.convert(url, out, optimizer=True)
    assert_export_is(out, PLAIN.truth)


def test_bucket_to_bucket_in_parts_with_few_requests(s3, large, out):
    run, _, source = large
    ckptsvc.convert(run, out)
    url = s3.new_bucket() + "/models/a"
    report = ckptsvc.convert(source, url)
    reads = [request for request in s3.requests if request[0] == "GET" and "_states.pt" in request[1]]
    assert len([request for request in s3.requests if "partNumber" in request[2]]) == 2
    assert len(reads) < 100  # of 204 fragments, and the metadata
    assert (s3.tree(url), report.unchecked_bytes) == (tree(out), 0)


def test_one_parameter_downloads_little_more_than_itself(s3, large):
    _, truth, source = large
    state = ckptsvc.open(source).state("middle")
    assert (state["exp_avg"] == truth["middle::exp_avg"].numpy()).all()
    assert sum(size for *_, size in s3.requests) < 3 * 800_000 + 400_000  # of 38 MB


def test_the_shards_after_the_first_are_opened_together(s3, tmp_path, monkeypatch):
    write_run(tmp_path, [{"w": (400_000,)}], 4, 3)
    url, waits = s3.upload(tmp_path, s3.new_bucket()), Counter()

    def counted(request, path_of):
        def call(self, about, *rest):
            waits[path_of(about)] += threading.current_thread() is threading.main_thread()
            return request(self, about, *rest)

        return call

    monkeypatch.setattr(bucket.Bucket, "fetch", counted(bucket.Bucket.fetch, lambda file: file.path))
    monkeypatch.setattr(bucket.Bucket, "file", counted(bucket.Bucket.file, str))
    assert ckptsvc.open(url).describe("w").fragments == ckptsvc.open(tmp_path).describe("w").fragments
    first, *others = (count for path, count in sorted(waits.items()) if "optim" in path)
    assert (first > 3, others) == (True, [0, 0, 0])


def test_one_round_serves_many_files_and_reads_to_and_fro_start_no_more(s3, tmp_path):
    for name in range(8):
        (tmp_path / str(name)).write_bytes(bytes(200_000))
    url = s3.upload(tmp_path, s3.new_bucket())
    files = Store().files([(f"{url}/{name}", None) for name in range(8)])
    s3.requests.clear()
    with Store().reader() as reader:
        reader.expect(files)
        reader.read(files[0], 0, 1)
        reader.read(files[1], 0, 1)
        assert len(s3.requests) == 8
        for offset in (50_000, 100_000) * 2:
            for file in files:
                reader.read(file, offset, 1)
                reader.read(files[0], 0, 1)
    assert len(s3.requests) < 4 * 8  # for three pages of each


@pytest.mark.parametrize("seed", range(2))
def test_guessed_reads_give_the_files_own_bytes(seed, s3, tmp_path):
    rng, data = random.Random(seed), {}
    for name, size in enumerate([50_000, 50_000, 50_007, 41_000, 300_000, 9, 50_000]):
        (tmp_path / str(name)).write_bytes(data.setdefault(str(name), rng.randbytes(size)))
    url = s3.upload(tmp_path, s3.new_bucket())
    files = Store().files([(f"{url}/{name}", None) for name in data])
    with Store().reader() as reader:
        reader.expect(files[seed:])
        for file in files:
            spans = [(0, 9), (file.size - 9, 9), (file.size // 3, file.size // 4), (rng.randrange(file.size), 1)]
            assert [reader.read(file, *span) for span in spans] == [data[file.name][at:][:n] for at, n in spans]


def test_a_network_fault_is_not_taken_for_a_changed_checkpoint(s3, monkeypatch):
    monkeypatch.setenv("CKPTSVC_BUCKET_RETRIES", "0")
    checkpoint = ckptsvc.open(s3.upload(PLAIN.run, s3.new_bucket() + "/step416"))
    s3.intercept = lambda *_: 500
    with pytest.raises(ckptsvc.CkptsvcError, match="network"):
        checkpoint.read("head.weight")


def test_a_key_that_obstore_cannot_list_hides_no_step(s3, cli, out):
    url = s3.upload(PLAIN.run, s3.new_bucket() + "/run")
    s3.api.put_object(Bucket=url.split("/")[2], Key="run/events//log", Body=b"")
    assert cli("batch", url, out, "--dry-run").stdout.splitlines()[-1] == "1 due"
    assert "Rename or remove" in cli("inspect", url + "/events").stderr


def test_random_reads_with_and_without_a_hint(s3, tmp_path):
    rng = random.Random(0)
    (tmp_path / "data").write_bytes(data := rng.randbytes(60_000))
    file = Store().file(s3.upload(tmp_path, s3.new_bucket()) + "/data")
    with Store().reader() as reader:
        for _ in range(8):
            ranges = [
                (file, at := rng.randrange(60_000), min(60_000 - at, rng.choice([1, 900, 9000]))) for _ in "12345"
            ]
            reader.prefetch(ranges[:3])
            assert [reader.read(*wanted) for wanted in ranges] == [data[at : at + size] for _, at, size in ranges]


@pytest.mark.parametrize("size", [10, 60_000])
def test_an_object_that_is_replaced_is_not_read(size, s3, tmp_path):
    (tmp_path / "data").write_bytes(bytes(60_000))
    url = s3.upload(tmp_path, s3.new_bucket())
    file = Store().file(url + "/data")
    (tmp_path / "data").write_bytes(b"x" * size)
    s3.upload(tmp_path, url)
    with Store().reader() as reader, pytest.raises(ckptsvc.DamagedCheckpoint, match="changed"):
        reader.read(file, 50_000, 10)


def test_requests_are_retried(s3, out):
    url, turns = s3.upload(PLAIN.run, s3.new_bucket() + "/run"), itertools.count()
    s3.intercept = lambda *_: 503 if next(turns) % 7 == 0 else None
    ckptsvc.convert(url, url + "-export")
    s3.intercept = lambda *_: None
    ckptsvc.convert(PLAIN.run, out)
    assert s3.tree(url + "-export") == tree(out)


def test_an_outage_is_waited_out_for_the_configured_time_however_many_requests_fail(s3, monkeypatch):
    monkeypatch.setitem(bucket_connection._BACKOFF, "max_backoff", timedelta(milliseconds=2))
    monkeypatch.setitem(bucket_connection._BACKOFF, "init_backoff", timedelta(milliseconds=1))
    url, turns = s3.upload(PLAIN.run, s3.new_bucket()), itertools.count()
    s3.intercept = lambda *_: 503 if next(turns) < 40 else None
    assert "head.weight" in ckptsvc.open(url)
    s3.intercept = lambda *_: 503
    monkeypatch.setenv("CKPTSVC_BUCKET_RETRY_SECONDS", "0.2")
    with pytest.raises(ckptsvc.CkptsvcError, match="503"):
        ckptsvc.open(url)
    monkeypatch.setenv("CKPTSVC_BUCKET_RETRY_SECONDS", "2m")
    with pytest.raises(ckptsvc.UsageError, match="number of seconds"):
        ckptsvc.open(url)


def test_answers_that_break_off_are_fetched_again(s3, large, out, monkeypatch):
    serve, turns = s3.server.app, itertools.count()

    def break_off(environ, start_response):
        body = b"".join(serve(environ, start_response))
        if len(body) > 100 and environ["REQUEST_METHOD"] == "GET" and next(turns) % 3 == 0:
            yield body[: len(body) // 2]
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        else:
            yield body

    monkeypatch.setattr(s3.server, "app", break_off)
    ckptsvc.convert(large[2], out, optimizer=True)
    assert_export_is(out, large[1])


# What obstore raised, without retrying, while SeaweedFS restarted behind a proxy.
NOT_READY = (
    "Generic S3 error: Error performing GET http://127.0.0.1/a - HTTP error: error sending request\n\nDebug source:\n"
    "HttpError {\n kind: Unknown,\n source: hyper_util::client::legacy::Error(\n Canceled,\n hyper::Error(\n Canceled,"
)


@pytest.mark.parametrize("to", ["safetensors", "torch"])
def test_requests_and_uploads_begin_again_when_a_connection_closes(to, s3, tmp_path, out, monkeypatch):
    (tmp_path / "model").mkdir()
    save_file({"w": torch.full((4_500_000,), 1e6)}, tmp_path / "model" / "model.safetensors")
    source, failed = s3.upload(tmp_path / "model", s3.new_bucket()), set()

    def failing_once(name, request):
        def call(self, key, *data, **options):
            if (name, key) in failed:
                return request(self, key, *data, **options)
            failed.add((name, key))
            if name == "put":
                next(iter(data[0]))
            raise obstore.exceptions.GenericError(NOT_READY)

        return call

    for name in ("get", "head", "put"):
        monkeypatch.setattr(obstore.store.S3Store, name, failing_once(name, getattr(obstore.store.S3Store, name)))
    remote = ckptsvc.convert(source, s3.new_bucket(), dtype="fp16", to=to)
    local = ckptsvc.convert(tmp_path / "model", out, dtype="fp16", to=to)
    assert (remote.overflows, remote.unchecked_bytes) == ({"w": 4_500_000}, local.unchecked_bytes)
    assert (s3.tree(remote.output), {name for name, _ in failed}) == (tree(out), {"get", "head", "put"})


def test_a_slow_upload_is_not_taken_for_a_silent_server(s3, monkeypatch):
    monkeypatch.setattr(bucket, "_SILENCE_SECONDS", 0.05)
    slow = bucket.Bucket(url := s3.new_bucket(), s3.env | {"CKPTSVC_BUCKET_RETRIES": "0"})
    s3.intercept = lambda *_: time.sleep(0.1)
    slow.put(url + "/a", 2, iter([b"ok"]))
    given_up = threading.Event()
    s3.intercept = lambda *_: given_up.wait(60) and 500
    with pytest.raises(ckptsvc.CkptsvcError, match="request failed"):
        slow.exists(url + "/a")
    given_up.set()
    s3.intercept = lambda *_: None
    assert s3.tree(url) == {"a": b"ok"}


def test_parts_stay_within_the_limits_of_every_cloud(s3):
    place, sizes = bucket.Bucket(url := s3.new_bucket(), s3.env), []
    place._writer = SimpleNamespace(put=lambda *_, chunk_size, **__: sizes.append(chunk_size))
    for size in (9 << 20, 9999 * (8 << 20) + 9998, (10_000 << 23) + 1, 5 << 40):
        place.put(url + "/a", size, iter([]))
        assert 5 << 20 <= sizes[-1] <= 4000 << 20
        assert size <= 10_000 * sizes[-1]
    with pytest.raises(ckptsvc.OutputError, match="5 TiB"):
        place.put(url + "/a", (5 << 40) + 1, iter([]))


@pytest.mark.parametrize("outcome", ["pending", "lost"])
def test_the_staged_export_stays_until_its_copy_is_there(outcome, s3, out, monkeypatch):
    monkeypatch.setattr(bucket, "_COPY_POLL_SECONDS", 0)
    url = s3.new_bucket() + "/my runs/50%25 é+#?[x]"
    name, key = f"{url}/model.safetensors"[5:].split("/", 1)
    ckptsvc.convert(LLAMA.run, url)
    ckptsvc.convert(PLAIN.run, out)
    copies, looks = [], itertools.count()

    def answer_before_copying(store, *keys):
        if outcome == "pending":
            s3.api.put_object(Bucket=name, Key=key, Body=b"")
            copies.append(partial(copy, store, *keys))

    copy = bucket.obstore.copy
    monkeypatch.setattr(bucket.obstore, "copy", answer_before_copying)
    s3.intercept = lambda method, *_: copies.pop()() if copies and method == "HEAD" and next(looks) > 1 else None
    if outcome == "pending":
        ckptsvc.convert(PLAIN.run, url, overwrite=True)
        assert s3.tree(url) == tree(out)
    else:
        with pytest.raises(ckptsvc.OutputError, match="is whole in") as caught:
            ckptsvc.convert(PLAIN.run, url, overwrite=True)
        assert s3.tree(str(caught.value).partition("whole in ")[2][:-1]) == tree(out)


@pytest.mark.parametrize("largest_copy", [5 << 30, 0])
def test_overwrite_replaces_an_export_and_nothing_else(largest_copy, s3, tmp_path, out, monkeypatch):
    monkeypatch.setattr(bucket, "_LARGEST_COPY", largest_copy)
    url = s3.new_bucket() + "/model"
    ckptsvc.convert(LLAMA.run, url, max_shard_size="20kB")
    (tmp_path / "README.md").write_text("mine")
    s3.upload(tmp_path, url)
    with pytest.raises(ckptsvc.OutputError, match="overwrite=True"):
        ckptsvc.convert(PLAIN.run, url)
    ckptsvc.convert(PLAIN.run, url, overwrite=True, optimizer=True)
    ckptsvc.convert(PLAIN.run, out, optimizer=True)
    assert s3.tree(url) == tree(out) | {"README.md": b"mine"}
    with pytest.raises(ckptsvc.OutputError, match="source"):
        ckptsvc.convert(url, url, overwrite=True)


@pytest.mark.parametrize("over_an_export", [False, True])
def test_a_failed_upload_leaves_the_bucket_as_it_was(over_an_export, s3, large):
    url = s3.new_bucket() + "/model"
    if over_an_export:
        ckptsvc.convert(PLAIN.run, url)
    before = s3.tree(url)
    s3.intercept = lambda method, path, query: 403 if "partNumber=2" in query and "model.safe" in path else None
    with pytest.raises(ckptsvc.AccessDenied):
        ckptsvc.convert(large[0], url, overwrite=True, assets_from=LLAMA.run)
    assert s3.tree(url) == before
    assert s3.api.list_multipart_uploads(Bucket=url.split("/")[2]).get("Uploads", []) == []


def test_a_corrupt_source_never_completes_an_upload(s3, tmp_path):
    write_run(tmp_path, [{"w": (2_500_001,)}], 2, 3)
    fragment = ckptsvc.open(tmp_path).describe("w").fragments["weight"][1]
    with (tmp_path / "global_step3" / fragment.file).open("r+b") as file:
        file.seek(fragment.offset + 8)
        file.write(b"oops")
    url = s3.new_bucket()
    with pytest.raises(ckptsvc.DamagedCheckpoint, match="checksum"):
        ckptsvc.convert(tmp_path, url + "/model.safetensors")
    assert not [request for request in s3.requests if request[0] == "POST" and "uploadId" in request[2]]
    assert (s3.tree(url), s3.api.list_multipart_uploads(Bucket=url[5:]).get("Uploads", [])) == ({}, [])


def test_a_killed_upload_is_no_model(s3):
    url, reached, killed = s3.new_bucket() + "/model", threading.Event(), threading.Event()

    def hold_the_last_shard(method, path, query):
        if method == "PUT" and "model-00002" in path:
            reached.set()
            killed.wait(60)
            return 500

    s3.intercept = hold_the_last_shard
    with subprocess.Popen([*COMMAND, "convert", LLAMA.run, url, "--max-shard-size", "20kB"], cwd=ROOT) as process:
        assert reached.wait(60)
        process.kill()
    killed.set()
    s3.intercept = lambda *_: None
    assert sorted(s3.tree(url)) == [JOURNAL, "config.json", "model-00001-of-00002.safetensors"]
    with pytest.raises(ckptsvc.DamagedCheckpoint):
        ckptsvc.open(url)
    ckptsvc.convert(LLAMA.run, url, overwrite=True)
    assert sorted(s3.tree(url)) == ["config.json", "model.safetensors"]


OVERWRITES = {
    "one file over one": ({"dtype": "bf16"}, {}),
    "shards over one file": ({}, {"max_shard_size": "20kB"}),
    "one file over shards": ({"max_shard_size": "20kB"}, {}),
    "shards over shards": ({"max_shard_size": "10kB", "dtype": "bf16"}, {"max_shard_size": "20kB"}),
}


def loadable(files):
    """The files that transformers would load from this folder, or None if it would refuse."""
    index = "model.safetensors.index.json"
    if "config.json" not in files or not {"model.safetensors", index} & files.keys():
        return None
    weights = ["model.safetensors"] if "model.safetensors" in files else json.loads(files[index])["weight_map"].values()
    return {name: files.get(name) for name in ("config.json", *weights)}


@pytest.mark.parametrize("kind", OVERWRITES)
def test_overwrite_never_mixes_two_exports_and_deletes_no_weights_before_the_new_are_there(kind, s3):
    (first, second), url, states = OVERWRITES[kind], s3.new_bucket() + "/model", []
    ckptsvc.convert(LLAMA.run, url, **first)
    old = s3.tree(url)
    s3.intercept = lambda method, *_: states.append(s3.tree(url)) if method in ("PUT", "DELETE", "POST") else None
    ckptsvc.convert(LLAMA.run, url, overwrite=True, **second)
    new = s3.tree(url)
    for state in states:
        assert loadable(state) in (loadable(old), loadable(new), *([None] if "dtype" in first else []))
        assert any(all(name in state for name in one if name.endswith(".safetensors")) for one in (old, new))
    assert not [name for name in new if name.startswith(".")]


@pytest.mark.parametrize("kind", OVERWRITES)
def test_the_old_export_survives_a_bucket_that_refuses_to_copy(kind, s3):
    (first, second), url = OVERWRITES[kind], s3.new_bucket() + "/model"
    ckptsvc.convert(LLAMA.run, url, **first)
    old = s3.tree(url)
    s3.intercept = lambda method, path, _: (
        method == "PUT" and "staging" not in path and path.endswith("tensors") and 403
    )
    with pytest.raises(ckptsvc.OutputError, match="is whole in"):
        ckptsvc.convert(LLAMA.run, url, overwrite=True, **second)
    assert {name: data for name, data in s3.tree(url).items() if "staging" not in name} == old


@pytest.mark.parametrize("last_request", ["model-00002-of-00002.safetensors", "config.json"])
def test_overwrite_works_after_a_kill_between_two_copies(last_request, s3, out):
    url = s3.new_bucket() + "/model"
    ckptsvc.convert(LLAMA.run, url, max_shard_size="10kB", dtype="bf16")

    def kill(method, path, _):
        if method == "PUT" and path.endswith(f"/model/{last_request}"):
            process.kill()
            return 500

    s3.intercept = kill
    process = subprocess.Popen([*COMMAND, "convert", LLAMA.run, url, "--max-shard-size=20kB", "--overwrite"], cwd=ROOT)
    assert process.wait() == -9
    s3.intercept = lambda *_: None
    for target in (url, out):
        ckptsvc.convert(LLAMA.run, target, dtype="fp16", overwrite=True)
    assert s3.tree(url) == tree(out)


@pytest.mark.parametrize("staged", [False, True])
def test_an_object_that_vanishes_before_the_commit_is_an_error(staged, s3):
    url = s3.new_bucket()
    if staged:
        ckptsvc.convert(PLAIN.run, url)
    before = s3.tree(url)

    def delete_the_first_shard(method, path, _):
        if method == "PUT" and "model-00002" in path:
            s3.api.delete_object(Bucket=url[5:], Key=path.split("/", 2)[2].replace("model-00002", "model-00001"))

    s3.intercept = delete_the_first_shard
    with pytest.raises(ckptsvc.OutputError, match=r"00001-of-00002\.safetensors is missing"):
        ckptsvc.convert(LLAMA.run, url, max_shard_size="20kB", overwrite=True)
    assert s3.tree(url) == before


def test_errors_are_one_clear_line(s3, refusal, monkeypatch, out):
    assert "no bucket" in refusal("s3://no-such-bucket/run")
    assert "does not exist" in refusal(s3.new_bucket() + "/run")
    monkeypatch.setenv("CKPTSVC_BUCKET_RETRIES", "1")
    for scheme, status, words in (("s3", 500, "endpoint"), ("gs", 403, "credentials"), ("az", 403, "credentials")):
        s3.intercept = lambda *_, status=status: status
        assert words in refusal(f"{scheme}://bucket/run")
    without = run_command("convert", "s3://bucket/run", out, before="import sys; sys.modules['obstore'] = None")
    assert (without.returncode, "`cloud`" in without.stderr) == (2, True)


def test_a_bucket_as_served_root_and_output_root(s3, out):
    url = s3.new_bucket()
    s3.upload(LLAMA.run, url + "/runs/a")
    s3.upload(LLAMA.run, url + "/runs-private/a")
    ckptsvc.convert(LLAMA.run, out)
    with serving(url + "/runs", "--output-root", url + "/out") as http, ckptsvc.Client(str(http.base_url)) as client:
        ((id, name),) = [(item["id"], item["name"]) for item in client.checkpoints()]
        assert name == "runs/a/global_step3"
        assert http.get(f"/v1/checkpoints/{id}/files/model.safetensors").content == tree(out)["model.safetensors"]
        job = client.wait(client.submit(id))
        assert s3.tree(job["items"][0]["output"]) == tree(out)
        assert http.get(f"/v1/jobs/{job['id']}/items/{id}/files/config.json").content == tree(out)["config.json"]
        s3.upload(out, job["items"][0]["output"] + "/.ckptsvc-staging-killed")
        client.delete_job(job)
        assert s3.tree(url + "/out") == {}
        job = _cancelled_while_publishing(s3, client, id)
        assert (job["state"], s3.tree(job["items"][0]["output"])) == ("succeeded", tree(out))
        with pytest.raises(ckptsvc.AccessDenied):
            client.submit(id, assets_from=url + "/runs/../runs-private/a")


def _cancelled_while_publishing(s3, client, id):
    reached, cancelled = threading.Event(), threading.Event()

    def hold_the_copies(method, path, _):
        if method == "PUT" and "staging" not in path:
            reached.set()
            cancelled.wait(60)

    s3.intercept = hold_the_copies
    job = client.submit(id)
    assert reached.wait(60)
    client.cancel_job(job)  # takes longer than a worker's patience
    cancelled.set()
    return client.wait(job, check=False)


def test_batch_between_buckets(s3, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    url = s3.upload(PLAIN.run, s3.new_bucket() + "/run")
    assert [cli("batch", url, url + "-models").stdout.splitlines()[-1] for _ in "12"] == ["1 converted", "1 skipped"]
    receipt, *exported = s3.tree(url + "-models")
    assert exported == ["global_step3/model.safetensors"]
    assert json.loads(s3.tree(url + "-models")[receipt]).keys() == {
        "version",
        "source",
        "files",
        "input_version",
        "output_version",
    }

    def on_a_new_machine(*options):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / os.urandom(4).hex()))
        return cli("batch", url, url + "-models", *options).stdout.splitlines()[-1]

    assert (on_a_new_machine(), on_a_new_machine("--dtype=bf16")) == ("1 skipped", "1 converted")
    ckptsvc.convert(LLAMA.run, url + "-models/global_step3", overwrite=True)
    assert on_a_new_machine("--dtype=bf16") == "1 failed"


@pytest.mark.parametrize(("outages", "state"), [(1, "succeeded"), (3, "failed")])
def test_a_jobs_item_is_retried_after_an_outage_and_resumes(outages, state, s3, tmp_path, out):
    (tmp_path / "sitecustomize.py").write_text("from ckptsvc.export import resuming; resuming._SMALLEST_BYTES = 0")
    env = {"CKPTSVC_BUCKET_RETRIES": "0", "CKPTSVC_JOB_RETRY_SECONDS": "0.1", "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    url, turns = s3.new_bucket(), itertools.count()
    s3.intercept = lambda method, path, _: method == "PUT" and "model-00002" in path and next(turns) < outages and 503
    ckptsvc.convert(LLAMA.run, out, max_shard_size="20kB")
    with serving(LLAMA.run, "--output-root", url, env=env) as http, ckptsvc.Client(str(http.base_url)) as client:
        (item,) = client.wait(client.submit(pattern="*", max_shard_size="20kB"), check=False)["items"]
    assert (item["state"], item["attempts"]) == (state, min(3, outages + 1))
    assert s3.tree(item["output"]) == (tree(out) if state == "succeeded" else {})
    uploads = [path for method, path, *_ in s3.requests if method == "PUT" and "staging" in path]
    assert sum("model-00001" in path for path in uploads) == 1
