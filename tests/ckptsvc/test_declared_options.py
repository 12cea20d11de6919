"""Each option is declared once, and every front end offers it."""

import inspect
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, load_file

import ckptsvc
from ckptsvc.cli.app import all_commands
from ckptsvc.options import OPTIONS, QUERY_OPTIONS
from tests.support.cases import Case, assert_same_tensors, load_export
from tests.support.processes import serving

CASE = Case.named("z1-fp32")
DEFAULTS = {name: declared.default for name, declared in OPTIONS.items()}
READING = {name: DEFAULTS[name] for name, declared in OPTIONS.items() if declared.for_reading}


@pytest.fixture(scope="module")
def server():
    with serving(CASE.run) as server:
        yield server


@pytest.fixture
def client(server):
    with ckptsvc.Client(str(server.base_url)) as client:
        yield client


def defaults_of(function):
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def test_convert_has_a_keyword_for_each_option():
    others = {"source", "output", "tag", "step", "overwrite", "fsync", "dry_run", "scheduler", "progress"}
    assert {name: value for name, value in defaults_of(ckptsvc.convert).items() if name not in others} == DEFAULTS


@pytest.mark.parametrize("name", ["open", "verify", "verify_run", "stats", "stats_over_steps"])
def test_functions_that_read_have_a_keyword_for_each_reading_option(name):
    assert defaults_of(getattr(ckptsvc, name)).items() >= READING.items()


@pytest.mark.parametrize("name", sorted(all_commands().by_name.keys() - {"ls", "serve"}))
def test_every_command_with_a_source_takes_a_key(name):
    assert "--key NAME" in all_commands().by_name[name].parser.format_usage()


def test_the_server_offers_each_option(server):
    document = server.get("/openapi.json").json()
    assert document["components"]["schemas"]["JobOptions"]["properties"].keys() == OPTIONS.keys()
    for path, methods in document["paths"].items():
        if path.startswith(("/v1/checkpoints/", "/v1/runs/")) and not path.endswith("/models"):  # it lists the keys
            query = {parameter["name"] for parameter in methods["get"]["parameters"]}
            assert query >= (QUERY_OPTIONS.keys() if "/files" in path else {"key"}), path


def test_every_front_end_gives_the_same_bytes(cli, client, tmp_path):
    options = {"dtype": "bf16", "keep_fp32": "*.bias", "exclude": ["gain"], "rename": {"blocks.": "layers."}}
    flags = ["--dtype", "bf16", "--keep-fp32", "*.bias", "--exclude", "gain", "--rename", "blocks.=layers."]
    id = client.checkpoints()[0]["id"]
    ckptsvc.convert(CASE.run, tmp_path / "python", **options)
    cli("convert", CASE.run, tmp_path / "cli", *flags)
    client.download(id, "model.safetensors", f"{tmp_path}/download/", **options)
    client.download_result(client.wait(client.submit(id, **options)), id, "model.safetensors", f"{tmp_path}/job/")

    (content,) = {(tmp_path / name / "model.safetensors").read_bytes() for name in ("python", "cli", "download", "job")}
    expected = {
        name.replace("blocks.", "layers."): value.bfloat16() if narrowed else value
        for name, value in CASE.weights.items()
        for narrowed in [value.dtype is torch.float and not name.endswith(".bias")]
        if name != "gain"
    }
    assert_same_tensors(load(content), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_key_reaches_every_command_function_and_route(cli, tmp_path):
    run, values = tmp_path / "runs" / "step_1", {"model": 1.0, "ema": 2.0}
    dcp.save({key: {"weight": torch.full((2,), value)} for key, value in values.items()}, checkpoint_id=run)
    assert "choose with --key: " in cli("inspect", run, "--key", "ema").stdout
    assert cli("diff", run, run, "--key", "ema").status == 0
    assert cli("diff", run, run, "--key", "ema", "--key-a", "model").status == 1
    assert not ckptsvc.diff(run, run, key_a="model", key_b="ema").equal
    with serving(run.parent) as server, ckptsvc.Client(str(server.base_url)) as client:
        id, etags = client.checkpoints()[0]["id"], set()
        assert client.diff(id, id, key="ema")["equal"]
        assert not client.diff(id, id, key="ema", key_b="model")["equal"]
        for call in (client.summary, client.verify, client.parameters, client.files):
            with pytest.raises(ckptsvc.CkptsvcError, match="typo"):
                call(id, key="typo")
        for key, value in values.items():
            out = tmp_path / key
            summary = client.summary(id, key=key)
            assert (summary["key"], sorted(summary["keys"])) == (key, ["ema", "model"])
            assert json.loads(cli("inspect", run, "--key", key, "--json").stdout)["key"] == key
            cli("convert", run, out / "convert", "--key", key)
            cli("get", run, "weight", out / "get" / "model.safetensors", "--key", key)
            cli("batch", run.parent, tmp_path / "batch", "--key", key)
            client.download(id, "model.safetensors", f"{out}/download/", key=key)
            client.download_result(client.wait(client.submit(id, key=key)), id, "model.safetensors", f"{out}/job/")
            files = [*out.glob("*/model.safetensors"), tmp_path / "batch" / "step_1" / "model.safetensors"]
            assert [load_file(path)["weight"][0] for path in files] == [value] * 5
            assert ckptsvc.open(run, key=key).read("weight")[0] == client.read(id, "weight", key=key)[0] == value
            assert ckptsvc.stats(run, key=key).tensors[0].max == client.stats(id, key=key)["tensors"][0]["max"] == value
            etags.add(server.head(f"/v1/checkpoints/{id}/files/model.safetensors?key={key}").headers["etag"])
        assert len(etags) == 2


def test_a_download_with_allow_missing_opens_a_step_without_its_optimizer_files(copy_of, tmp_path):
    case = copy_of("z2-fp16")
    for path in case.step.glob("*optim_states.pt"):
        path.unlink()
    with serving(case.run) as server, ckptsvc.Client(str(server.base_url)) as client:
        id = client.checkpoints()[0]["id"]
        with pytest.raises(ckptsvc.DamagedCheckpoint, match="allow_missing=true"):
            client.files(id)
        path = client.download(id, "model.safetensors", tmp_path / "a", allow_missing=True)
    assert torch.equal(load_file(path)["embed.weight"], case.weights["embed.weight"].half().float())


def test_a_mapping_may_rename_text_with_an_equals_sign(tmp_path, out):
    ckptsvc.convert(CASE.run, tmp_path / "first", rename="gain=a=b")
    ckptsvc.convert(tmp_path / "first", out, rename={"a=b": "c"})
    assert "c" in load_export(out)


def test_the_client_refuses_an_option_that_a_download_would_ignore(client):
    with pytest.raises(ckptsvc.UsageError, match="no option 'keepfp32'"):
        client.files(client.checkpoints()[0]["id"], keepfp32="*")


def test_each_front_end_spells_an_option_its_own_way(cli, client, out):
    id = client.checkpoints()[0]["id"]
    error = json.loads(cli("convert", CASE.run, out, "--rename", "a", "--json").stdout)["error"]
    assert (error["option"], error["message"].split()[0]) == ("rename", "--rename")
    for call in (lambda: ckptsvc.convert(CASE.run, out, rename="a"), lambda: client.files(id, rename="a")):
        with pytest.raises(ckptsvc.UsageError, match=r"^`rename` takes") as raised:
            call()
        assert raised.value.option == "rename"


def test_an_option_that_the_schema_refuses_is_named_too(client):
    for call in (client.files, client.submit):
        with pytest.raises(ckptsvc.UsageError) as raised:
            call(client.checkpoints()[0]["id"], last="three")
        assert raised.value.option == "last"


def test_the_file_and_rank_of_an_error_reach_every_front_end(copy_of, cli, out):
    case = copy_of("z1-fp32")
    shard = case.shard(1)
    shard.write_bytes(shard.read_bytes()[:100])
    expected = {"file": str(shard), "rank": 1}
    assert json.loads(cli("convert", case.run, out, "--json").stdout)["error"].items() >= expected.items()
    assert json.loads(cli("batch", case.run, out, "--json").stdout)["items"][0]["error"].items() >= expected.items()
    with serving(case.run) as server, ckptsvc.Client(str(server.base_url)) as client:
        (item,) = client.checkpoints()
        assert item["problem"].items() >= expected.items()
        for call in (lambda: client.parameters(item["id"]), lambda: client.wait(client.submit(item["id"]))):
            with pytest.raises(ckptsvc.CkptsvcError) as raised:
                call()
            assert (raised.value.file, raised.value.rank) == (str(shard), 1)
