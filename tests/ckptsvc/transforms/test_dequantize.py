"""`convert --dequantize`, against torch and transformers' own FP8 loader."""

import json

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import ckptsvc
from tests.support.cases import assert_same_tensors, load_export, write_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def quantize(weight, block):
    """Returns the codes, the scales, and the values that they stand for."""
    *stack, rows, columns = weight.shape
    scales = 0.01 + torch.rand(*stack, -(-rows // block[0]), -(-columns // block[1])) / 100
    full = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    codes = (weight / full).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * full


def write_fp8(folder, weights, block, config=None):
    tensors, truth = dict(weights), {name: value.float() for name, value in weights.items()}
    for name in (name for name in weights if "proj" in name):
        tensors[name], tensors[f"{name}_scale_inv"], truth[name] = quantize(weights[name], block)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    if config is not None:
        settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block}
        write_json(folder / "config.json", config | {"quantization_config": settings})
    return truth


@pytest.mark.parametrize(("block", "config"), [((128, 128), None), ((64, 32), {})])
def test_blocks_may_end_early_and_experts_may_be_stacked(block, config, tmp_path, out):
    weights = {"a_proj.weight": torch.randn(576, 701), "experts.up_proj": torch.randn(3, 257, 128)}
    weights |= {"embed.weight": torch.randn(9, 9).bfloat16(), "gate.e_score_correction_bias": torch.randn(3)}
    truth = write_fp8(tmp_path / "fp8", weights, block, config)
    ckptsvc.convert(tmp_path / "fp8", out, dequantize=True, dtype="bf16")
    assert_same_tensors(load_export(out), {n: v if n.endswith("bias") else v.bfloat16() for n, v in truth.items()})


def test_loads_as_transformers_dequantizes_it_and_serves_as_a_base(tmp_path, out):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 11, "num_hidden_layers": 1, "head_dim": 8}
    model = hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes, num_attention_heads=2, num_key_value_heads=1))
    write_fp8(tmp_path / "fp8", model.state_dict(), (8, 4), model.config.to_dict())
    expected = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "fp8", quantization_config=hf.FineGrainedFP8Config(dequantize=True), dtype=torch.float32
    )
    ckptsvc.convert(tmp_path / "fp8", out, dequantize=True)
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    model = hf.AutoModelForCausalLM.from_pretrained(out)
    assert_same_tensors(model.state_dict(), expected.state_dict())

    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    ckptsvc.convert(tmp_path / "adapter", tmp_path / "merged", merge_lora=True, base=tmp_path / "fp8")
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict(), rtol=1e-6, atol=5e-7)


def test_refuses_what_it_would_have_to_guess(tmp_path, out):
    write_fp8(tmp_path / "fp8", {"proj.weight": torch.randn(192, 128)}, (128, 128))  # or blocks of 96 rows
    with pytest.raises(ckptsvc.ExportRefused, match="size of a block"):
        ckptsvc.convert(tmp_path / "fp8", out, dequantize=True)
    with pytest.raises(ckptsvc.ExportRefused, match="mean of their codes"):
        ckptsvc.average([tmp_path / "fp8"] * 2, out)
    for scales in (torch.ones(1, 4), torch.ones(1, 1)):
        save_file({"p.qweight": torch.ones(2, 4, dtype=torch.int32), "p.scales": scales}, tmp_path / "gptq.safetensors")
        with pytest.raises(ckptsvc.ExportRefused, match=r"cannot dequantize: p\.qweight"):
            ckptsvc.convert(tmp_path / "gptq.safetensors", out, dequantize=True)
