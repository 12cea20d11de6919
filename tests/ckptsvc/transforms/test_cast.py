"""What `dtype` must not cast: quantized tensors, and those that a 16-bit model kept in fp32."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_same_tensors, load_export, write_json
from tests.support.processes import serving
from tests.support.synthetic import write_run

FP8, BF16, FP16, FP32 = torch.float8_e4m3fn, torch.bfloat16, torch.half, torch.float
QUANTIZED = {
    "gptq": {"qweight": torch.int32, "qzeros": torch.int32, "g_idx": torch.int32, "scales": FP16},
    "awq": {"qweight": torch.int32, "qzeros": torch.int32, "scales": FP16},
    "bitsandbytes 8 bit": {"weight": torch.int8, "SCB": FP32, "weight_format": torch.uint8},
    "bitsandbytes 4 bit": {"weight": torch.uint8, "weight.absmax": FP32, "weight.quant_map": FP32},
    "bitsandbytes in bf16": {"weight": BF16, "weight.absmax": torch.uint8, "weight.nested_absmax": FP32},
    "bitsandbytes in fp32": {"weight": FP32, "weight.absmax": FP32, "weight.nested_quant_map": FP32},
    "compressed-tensors int4": {"weight_packed": torch.int32, "weight_scale": BF16, "weight_shape": torch.int64},
    "compressed-tensors fp8": {"weight": FP8, "weight_scale": BF16, "input_scale": FP32, "attn.k_scale": FP32},
    "nvfp4": {"weight_packed": torch.uint8, "weight_scale": FP8, "weight_global_scale": FP32},
    "mxfp4": {"down_proj_blocks": torch.uint8, "down_proj_scales": torch.uint8},
    "block fp8": {"weight": FP8, "weight_scale_inv": FP32},
    "block fp8 experts": {"gate_up_proj": FP8, "gate_up_proj_scale_inv": FP32},
    "deepseek's own fp8": {"weight": FP8, "scale": FP32},
    "comfyui fp8": {"weight": FP8, "scale_weight": FP32},
}


def random(dtype, *shape):
    return (100 * torch.rand(shape, generator=torch.Generator().manual_seed(0))).to(dtype)


def write_safetensors(folder, tensors):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize("method", QUANTIZED)
def test_quantized_tensors_pass_through_and_the_rest_is_cast(method, dtype, tmp_path, out):
    packed = {f"proj.{name}": random(kind, 8, 1) for name, kind in QUANTIZED[method].items()}
    plain = {name: random(FP32, 4) for name in ("embed.weight", "proj.bias", "norm.scale", "logit_scale")}
    source = write_safetensors(tmp_path / "model", packed | plain)
    ckptsvc.convert(source, out, dtype=str(dtype).removeprefix("torch."))
    assert_same_tensors(load_export(out), packed | {name: value.to(dtype) for name, value in plain.items()})


def test_codes_pass_through_when_their_scales_are_filtered_out(tmp_path, out):
    source = write_safetensors(tmp_path / "model", {"a.weight": random(FP8, 4), "a.weight_scale": random(FP32, 1)})
    report = ckptsvc.convert(source, out, include="*.weight")
    assert load_export(out)["a.weight"].dtype is FP8
    assert "Did not cast 1 tensor, because they are quantized" in report.notes[0]


def test_fp8_without_scales_is_a_weight_unless_the_config_says_otherwise(tmp_path, out):
    tensors = {"a.weight": random(FP8, 4), "norm.scale": random(FP8, 4)}
    source = write_safetensors(tmp_path / "model", tensors)
    assert "have no scales" in ckptsvc.convert(source, out).notes[0]
    assert_same_tensors(load_export(out), {name: value.float() for name, value in tensors.items()})
    write_json(source / "config.json", {"quantization_config": {"quant_method": "fp8"}})
    ckptsvc.convert(source, out, overwrite=True)
    assert_same_tensors(load_export(out), tensors)


def test_a_real_qlora_run_keeps_its_containers(out):
    case = Case(FIXTURES / "faults" / "qlora-bf16-storage")
    ckptsvc.convert(case.run, out)
    packed = {name: value for name, value in case.weights.items() if "_proj" in name}
    assert_same_tensors({name: value for name, value in load_export(out).items() if "_proj" in name}, packed)


def test_get_and_the_state_route_follow_the_same_rules(cli, tmp_path):
    tensors = {"a.weight": random(FP8, 4), "a.weight_scale": random(FP32, 1), "bias": random(FP32, 2)}
    source = write_safetensors(tmp_path / "model", tensors | {"b.weight": random(BF16, 9)})
    with serving(source) as server, ckptsvc.Client(str(server.base_url)) as client:
        id = client.checkpoints()[0]["id"]
        for name, value in tensors.items():
            for query in ({}, {"dtype": "bf16"}):
                path = tmp_path / "one.safetensors"
                cli("get", source, name, path, "--overwrite", *(f"--dtype={dtype}" for dtype in query.values()))
                assert_same_tensors(load_file(path), {"weight": value})
                served = server.get(f"/v1/checkpoints/{id}/parameters/{name}/state", params=query)
                assert served.content == path.read_bytes()
            assert client.read(id, name).tolist() == ckptsvc.open(source).read(name).tolist() == value.tolist()
        served = load(server.get(f"/v1/checkpoints/{id}/files/model.safetensors?dtype=fp16").content)
    assert_same_tensors(served, tensors | {"b.weight": random(BF16, 9).half()})


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_fp32_buffer_of_a_bf16_run_stays(stage, tmp_path, out):
    bias = 8 + random(FP32, 16) / 1e4
    truth = write_run(tmp_path / "run", [{"weight": (3,)}], 2, stage, buffers={"bias": bias, "low": random(BF16, 2)})
    report = ckptsvc.convert(tmp_path / "run", out, dtype="bf16")
    assert_same_tensors(load_export(out), {"weight": truth["weight"].bfloat16(), "bias": bias, "low": random(BF16, 2)})
    assert "itself kept them in fp32: bias." in report.notes[0]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("body", "body_is_trained", "kept"),
    [
        (BF16, True, {"1.weight", "1.bias", "counts"}),
        (BF16, False, {"counts"}),  # all that is trained is fp32, so those are master weights
        (FP32, True, set()),
    ],
)
def test_dcp(body, body_is_trained, kept, tmp_path, out):
    model = torch.nn.Sequential(
        torch.nn.Linear(9, 9, dtype=body).requires_grad_(body_is_trained), torch.nn.Linear(2, 2)
    )
    model.register_buffer("counts", random(FP32, 3))
    weights, optimizer = get_state_dict(model, torch.optim.Adam(p for p in model.parameters() if p.requires_grad))
    dcp.save({"model": weights, "optimizer": optimizer}, checkpoint_id=tmp_path / "step")
    ckptsvc.convert(tmp_path / "step", out, dtype="bf16")
    assert_same_tensors(load_export(out), {n: w if n in kept else w.bfloat16() for n, w in weights.items()})


def test_a_router_bias_of_an_fp32_source_gets_advice(cli, tmp_path, out):
    tensors = {"gate.weight": random(FP32, 4), "gate.e_score_correction_bias": random(FP32, 4)}
    source = write_safetensors(tmp_path / "model", tensors)
    assert "--keep-fp32 '*e_score_correction_bias'" in cli("convert", source, out, "--dtype", "bf16").stderr
    words = "--dtype", "bf16", "--keep-fp32", "*e_score_correction_bias", "--overwrite"
    assert cli("convert", source, out, *words).stderr == ""
    assert_same_tensors(load_export(out), tensors | {"gate.weight": random(BF16, 4)})


def test_keep_fp32_takes_the_checkpoints_names_and_covers_ties(out):
    case = Case.named("z2-bf16-everything")
    report = ckptsvc.convert(case.run, out, dtype="bf16", keep_fp32=["head.weight", "typo"], rename="head=top")
    exported = load_export(out)
    assert torch.equal(exported["top.weight"], case.weights["head.weight"])
    assert (exported["embed.weight"].dtype, exported["gain"].dtype) == (FP32, BF16)
    assert report.warnings == ["`keep_fp32` 'typo' matches no tensor."]
