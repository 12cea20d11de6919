"""`--to torch`, judged by torch.load, zipfile and the libraries that load pytorch_model.bin."""

import random
import zipfile

import pytest
import torch
import transformers

import ckptsvc
from ckptsvc.service.registry import checkpoint_id
from tests.support.cases import Case, assert_same_tensors, load_export, tree
from tests.support.processes import serving
from tests.support.synthetic import write_run

LLAMA = Case.named("hf-trainer-z3")


@pytest.mark.parametrize("name", ["z3-bf16-everything", "hf-trainer-z3"])
@pytest.mark.parametrize("options", [{}, {"dtype": "bf16", "tied": "once"}])
def test_it_holds_what_the_safetensors_export_does(name, options, tmp_path, out):
    run = Case.named(name).run
    expected = ckptsvc.convert(run, out, **options)
    report = ckptsvc.convert(run, path := tmp_path / "model.pt", to="torch", **options)
    assert (report.tensor_count, zipfile.ZipFile(path).testzip()) == (expected.tensor_count, None)
    for mmap in (False, True):
        assert_same_tensors(torch.load(path, weights_only=True, mmap=mmap), load_export(out))
    assert_same_tensors(dict(ckptsvc.open(path).state_dict()), load_export(out))


@pytest.mark.parametrize("size", [None, "4kB"])
def test_transformers_loads_the_folder(size, out):
    report = ckptsvc.convert(LLAMA.run, out, to="torch", max_shard_size=size)
    assert list(report.files)[-1] == ("pytorch_model.bin.index.json" if size else "pytorch_model.bin")
    assert_same_tensors(transformers.AutoModelForCausalLM.from_pretrained(out).state_dict(), LLAMA.weights)
    first = torch.load(min(out.glob("*.bin")), weights_only=True)
    assert first["lm_head.weight"].data_ptr() == first["model.embed_tokens.weight"].data_ptr()


def test_overwrite_replaces_an_export_of_either_format_and_nothing_else(tmp_path, out):
    ckptsvc.convert(LLAMA.run, out, to="torch", max_shard_size="4kB")
    with pytest.raises(ckptsvc.OutputError, match="already holds an export"):
        ckptsvc.convert(LLAMA.run, out, to="torch")
    for number, to in enumerate(("torch", "safetensors", "torch")):
        ckptsvc.convert(LLAMA.run, out, to=to, overwrite=True)
        ckptsvc.convert(LLAMA.run, tmp_path / str(number), to=to)
        assert tree(out) == tree(tmp_path / str(number))
    torch.save({"mine": torch.ones(1)}, out / "pytorch_model.bin")
    for target in (out, out / "pytorch_model.bin"):
        with pytest.raises(ckptsvc.OutputError, match="which no export wrote"):
            ckptsvc.convert(LLAMA.run, target, to="torch", overwrite=True)


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("model.bin", [], "or give --to torch"),
        ("model.safetensors", ["--to", "torch"], "ends in .bin"),
        ("folder", ["--to", "torch", "--optimizer"], "weights alone"),
    ],
)
def test_wrong_usage(name, options, complaint, cli, tmp_path):
    outcome = cli("convert", LLAMA.run, tmp_path / name, *options)
    assert (outcome.status, list(tmp_path.iterdir())) == (2, [])
    assert complaint in outcome.stderr


def test_a_server_gives_any_range_of_it_and_writes_it_as_a_job(tmp_path, out):
    write_run(run := tmp_path / "runs/a", [{"large": (700, 1001), "small": (3,), "other": (300_001,)}], 2, 3)
    ckptsvc.convert(run, out, to="torch")
    expected, id, choices = (
        (out / "pytorch_model.bin").read_bytes(),
        checkpoint_id(ckptsvc.open(run).path),
        random.Random(0),
    )
    members = [member.header_offset for member in zipfile.ZipFile(out / "pytorch_model.bin").infolist()]
    with serving(run.parent) as client, ckptsvc.Client(str(client.base_url)) as api:
        url = f"/v1/checkpoints/{id}/files/pytorch_model.bin"
        assert api.files(id, to="torch") == [{"name": "pytorch_model.bin", "size": len(expected)}]
        # Each `exclude` that matches nothing gives a new plan, whose CRCs are not known yet.
        for number, start in enumerate(
            [len(expected) - 30, *(max(0, at + choices.randint(-40, 20)) for at in members)]
        ):
            stop = start + choices.choice([7, 200, 1_500_000])
            response = client.get(url, params={"exclude": number}, headers={"Range": f"bytes={start}-{stop - 1}"})
            assert (response.status_code, response.content) == (206, expected[start:stop])
        whole, head = client.get(url), client.head(url)
        assert (whole.content, int(head.headers["content-length"])) == (expected, len(expected))
        assert whole.headers["etag"] == head.headers["etag"] != client.head(f"{url}?dtype=bf16").headers["etag"]
        job = api.wait(api.submit(id, to="torch"))
        api.download_result(job, id, "pytorch_model.bin", tmp_path / "from-job.bin")
        assert (tmp_path / "from-job.bin").read_bytes() == expected


def test_a_server_does_not_give_it_without_weights_that_the_run_left_out():
    run = Case.named("ds0.8-z3").run
    with serving(run) as client:
        response = client.get(f"/v1/checkpoints/{checkpoint_id(ckptsvc.open(run).path)}/files/pytorch_model.bin")
    assert response.json()["code"] == "weights_missing"
