"""zero.Init, GatheredParameters, pretrained weights, and what a partitioned parameter does when it is touched."""

import copy
import io
import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import runtime
from runtime import utils, zero
from tests.runtime.meters import LiveBytes, counting_traffic
from tests.runtime.ranks import Logged
from tests.runtime.reference import (
    STAGES,
    EdgeCases,
    Reference,
    Stack,
    offload,
    seeded,
    settings,
    start,
    tokens_for,
    train_and_compare,
)
from tests.runtime.zero.test_parity import hugging_face_model, language_loss


def gathered_state(model):
    with zero.GatheredParameters(model.parameters()):
        return copy.deepcopy(model.state_dict())


class Cloned(Stack):
    def __init__(self):
        super().__init__()
        self.layers.extend(copy.deepcopy(self.layers))


def built_under_init(kind, stage, folder=None):
    build = {"edge_cases": EdgeCases, "cloned": Cloned}.get(kind, lambda: hugging_face_model(kind))
    reference = Reference(seeded(build))
    config = settings(stage, zero=offload("nvme", folder) if folder else None)
    torch.manual_seed(dist.get_rank())
    with zero.Init(config_dict_or_path=config):
        model = build()
    assert all(param.untyped_storage().nbytes() <= 4 for param in model.parameters())
    assert_close(gathered_state(model), reference.model.state_dict(), rtol=0, atol=0)
    loss_of = None if kind in ("edge_cases", "cloned") else language_loss
    train_and_compare(start(model, config), reference, steps=2, loss_of=loss_of, tolerance=5e-5)


@pytest.mark.parametrize(
    ("kind", "stage"),
    [("edge_cases", 3), ("edge_cases", 2), ("cloned", 3), ("llama", 3), ("gpt2", 3), ("llama lora", 3)],
)
def test_init_builds_the_model_that_rank_0_would(ranks, kind, stage):
    ranks(3).run(built_under_init, kind, stage)


def test_init_straight_to_nvme(ranks, tmp_path):
    ranks(2).run(built_under_init, "gpt2", 3, tmp_path)


def copied_before_initialize():
    reference = Reference(seeded(EdgeCases))
    with zero.Init():
        original = seeded(EdgeCases)
    with counting_traffic() as count:
        model = copy.deepcopy(original)
    assert count.calls == 0
    train_and_compare(start(model, settings(3)), reference)
    assert_close(gathered_state(original), seeded(EdgeCases).state_dict())


def test_a_copy_before_initialize_stays_partitioned(ranks):
    ranks(2).run(copied_before_initialize)


def late_write():
    with zero.Init(dtype=torch.bfloat16):
        first = nn.Linear(4, 4)
        view = first.weight.data[1]
        second = nn.Linear(4, 4)
        view.fill_(3)
        second.weight.data.copy_(first.weight.data)
    with zero.Init(enabled=False):
        assert nn.Linear(2, 2).weight.sum().isfinite()
    with zero.GatheredParameters([first.weight, second.weight]):
        assert first.weight.dtype == torch.bfloat16
        assert first.weight[1].tolist() == second.weight[1].tolist() == [3] * 4


def test_init_keeps_a_write_through_an_earlier_view(ranks):
    ranks(2).run(late_write)


def modified(stage, precision):
    model = seeded(Stack)
    engine = start(model, settings(stage, precision))
    weight = model.layers[1].weight
    engine.backward(engine(tokens_for(0)))
    engine.step()
    expected = utils.safe_get_full_fp32_param(weight)
    expected[3] = 0.5
    with zero.GatheredParameters(weight, modifier_rank=1), zero.GatheredParameters([weight, None]):
        if dist.get_rank() == 1:
            weight.data[3] = 0.5
    assert_close(utils.safe_get_full_fp32_param(weight), expected, rtol=0, atol=0)
    assert_close(gathered_state(model)["layers.1.weight"], expected.to(weight.dtype), rtol=0, atol=0)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_modifier_ranks_change_reaches_weights_and_masters(ranks, stage, precision):
    ranks(3).run(modified, stage, precision)


def without_modifier():
    model = seeded(Stack)
    before = copy.deepcopy(model.state_dict())
    engine = start(model, settings(3))
    with Logged() as log, zero.GatheredParameters(model.parameters()), torch.no_grad():
        reference = copy.deepcopy(model)
        assert engine(tokens_for(0)) == reference(tokens_for(0))
        model.layers[0].weight.zero_()
    assert "layers.0.weight were dropped" in log.text
    assert_close(gathered_state(model), before)
    assert_close(reference.state_dict(), before)


def test_changes_without_a_modifier_rank_are_dropped_with_a_warning(ranks):
    ranks(2).run(without_modifier)


def touched():
    model = seeded(Stack)
    engine = start(model, settings(3))
    weight = model.layers[0].weight
    assert (weight.shape, weight.numel(), weight.ds_numel, weight.dtype) == ((16, 16), 256, 256, torch.float32)
    assert isinstance(weight, nn.Parameter)
    assert "Partitioned" in repr(weight)
    assert model.to("cpu").float() is model
    for use in (
        weight.sum,
        lambda: weight.data.numpy(),
        lambda: weight.detach().clone(),
        lambda: torch.save(model.state_dict(), io.BytesIO()),
        lambda: copy.deepcopy(model),
        model.half,
    ):
        with pytest.raises(runtime.PartitionedParameterError, match=r"layers\.0\.weight"):
            use()
    other = Stack()
    model.load_state_dict(other.state_dict())
    with torch.inference_mode():
        assert engine(tokens_for(0)) == other(tokens_for(0))


def test_a_partitioned_parameter_raises_instead_of_looking_empty(ranks):
    ranks(2).run(touched)


def recovers():
    model = seeded(Stack)
    reference = Reference(model)
    engine = start(model, settings(3))
    for error in (ZeroDivisionError, KeyboardInterrupt):

        def fail(*_, error=error):
            raise error

        hook = model.layers[1].register_forward_pre_hook(fail)
        with pytest.raises(error):
            engine(tokens_for(0))
        hook.remove()
    train_and_compare(engine, reference)


def test_training_goes_on_after_an_error_in_forward(ranks):
    ranks(2).run(recovers)


def changed_in_place():
    engine = start(nn.Sequential(nn.Linear(3, 3), nn.Sigmoid()), settings(3))
    with pytest.raises(RuntimeError, match="inplace"):
        engine.backward(engine(torch.ones(3)).mul_(2).sum())


def test_autograd_still_notices_in_place_changes(ranks):
    ranks(1).run(changed_in_place)


def save_pretrained(folder, kind):
    model = seeded(hugging_face_model, kind)
    model.save_pretrained(folder, max_shard_size="5KB")
    if kind == "gpt2":  # as published: one file, keys without the prefix, no head
        for file in folder.glob("model*"):
            file.unlink()
        save_file(model.transformer.state_dict(), folder / "model.safetensors", {"format": "pt"})


def loaded(folder, kind, when):
    plain = seeded(hugging_face_model, kind).eval()
    torch.manual_seed(1)
    with zero.Init():
        model = type(plain).from_pretrained(folder) if when == "from_pretrained" else hugging_face_model(kind).eval()
    if when == "before":
        zero.load_pretrained(model, folder)
    assert all(param.untyped_storage().nbytes() <= 4 for param in model.parameters())
    engine = start(model, settings(3, zero={"stage3_param_persistence_threshold": 20}))
    if when == "after":
        zero.load_pretrained(engine, folder)
    assert_close(gathered_state(model), plain.state_dict(), rtol=0, atol=0)
    assert_close(utils.safe_get_full_tensors(model.parameters()), list(plain.parameters()), rtol=0, atol=0)
    prompt = {"input_ids": tokens_for(0), "min_new_tokens": 2, "max_new_tokens": 2, "pad_token_id": 0}
    assert_close(engine.generate(**prompt), plain.generate(**prompt))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("when", ["before", "after", "from_pretrained"])
def test_pretrained_weights(ranks, tmp_path, kind, when):
    ranks(1).run(save_pretrained, tmp_path, kind)
    ranks(3).run(loaded, tmp_path, kind, when)


def loading_peak(file):
    with LiveBytes() as live:
        with zero.Init():
            model = Stack(128, 24)
        zero.load_pretrained(model, file)
    assert_close(gathered_state(model), load_file(file))
    return live.peak


def test_no_rank_holds_pretrained_weights_in_full(ranks, tmp_path):
    save_file(Stack(128, 24).state_dict(), tmp_path / "model.safetensors")
    assert max(ranks(3).run(loading_peak, tmp_path / "model.safetensors")) < 0.5 * 24 * 128 * 128 * 4


def from_bin_files(folder):
    plain = seeded(Stack)
    for source in (folder / "whole", folder / "sharded", folder / "legacy.pt"):
        with zero.Init():
            model = Stack()
        zero.load_pretrained(model, source)
        assert_close(gathered_state(model), plain.state_dict(), rtol=0, atol=0)
    for source, complaint in (("nested.pt", "not a state dict"), ("cut.bin", "cut.bin"), ("", "holds neither")):
        with pytest.raises(runtime.CheckpointError, match=complaint):
            zero.load_pretrained(model, folder / source)


def test_pretrained_weights_in_bin_files(ranks, tmp_path):
    state = seeded(Stack).state_dict()
    state["layers.1.weight"] = state["layers.1.weight"].T.contiguous().T  # the same values in another order
    shard_of = {name: f"pytorch_model-{name.split('.')[1]}.bin" for name in state}
    for folder in ("whole", "sharded"):
        (tmp_path / folder).mkdir()
    for shard in set(shard_of.values()):
        torch.save({name: state[name] for name in state if shard_of[name] == shard}, tmp_path / "sharded" / shard)
    (tmp_path / "sharded/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    torch.save(state, tmp_path / "whole/pytorch_model.bin")
    torch.save(state, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save({"model": state}, tmp_path / "nested.pt")
    (tmp_path / "cut.bin").write_bytes((tmp_path / "whole/pytorch_model.bin").read_bytes()[:-200])
    ranks(3).run(from_bin_files, tmp_path)


def mismatched(folder):
    with zero.Init():
        model = Stack()
    before = gathered_state(model)
    with pytest.raises(runtime.CheckpointError, match=r"Missing: layers\.2\.bias.*Different shape: layers\.1\.bias"):
        zero.load_pretrained(model, folder)
    with pytest.raises(runtime.CheckpointError, match=r"does not exist|Another rank"):
        zero.load_pretrained(model, folder / "absent" if dist.get_rank() else folder, allow_missing=["*.bias"])
    assert_close(gathered_state(model), before)
    zero.load_pretrained(model, folder, allow_missing=["*.bias"])
    stored = load_file(folder / "model.safetensors")
    assert_close(gathered_state(model), before | stored | {"layers.1.bias": before["layers.1.bias"]})


def test_weights_that_do_not_fit_are_named_and_nothing_changes(ranks, tmp_path):
    state = Stack().state_dict() | {"layers.1.bias": torch.zeros(3)}
    del state["layers.2.bias"]
    save_file(state, tmp_path / "model.safetensors")
    ranks(2).run(mismatched, tmp_path)
