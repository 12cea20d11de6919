"""`state_dict`, `checkpoint[name]`, and `load_into` in one process."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ckptsvc
from tests.support.cases import Case, assert_same_tensors, load_export, tree
from tests.support.synthetic import write_run


def small(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))


def opened(tensors, tmp_path):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    return ckptsvc.open(tmp_path / "model.safetensors")


def test_tensors_have_their_stored_dtypes(tmp_path):
    dtypes = (torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool, torch.float64)
    tensors = {str(dtype): torch.arange(6).view(2, 3).to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 3)}
    checkpoint = opened(tensors, tmp_path)
    assert_same_tensors(dict(checkpoint.state_dict()), tensors)
    assert_same_tensors({name: checkpoint[name] for name in checkpoint}, tensors)
    assert checkpoint.state_dict().get("absent") is None
    with pytest.raises(ckptsvc.NotFound, match=r"^/.* Did you mean scalar"):
        checkpoint["scaler"]


def test_a_torch_dtype_means_what_its_name_does(tmp_path, out):
    run = Case.named("z3-bf16-everything").run
    ckptsvc.convert(run, out, dtype="bf16")
    ckptsvc.convert(run, tmp_path / "other", dtype=torch.bfloat16)
    assert tree(tmp_path / "other") == tree(out)
    assert_same_tensors(dict(ckptsvc.open(run).state_dict(torch.bfloat16)), load_export(out))
    with pytest.raises(ckptsvc.UsageError, match=r"torch\.int8"):
        ckptsvc.open(run).state_dict(torch.int8)


def test_a_checksum_that_spans_tensors_is_checked_by_the_last_lookup(tmp_path):
    truth = write_run(tmp_path / "run", [{str(number): (30_001,) for number in range(5)}], 1, 3)
    wanted = truth["1"].numpy().tobytes()[:64]
    for path in (tmp_path / "run").glob("*/*.pt"):
        path.write_bytes(path.read_bytes().replace(wanted, bytes(64)))
    with pytest.raises(ckptsvc.DamagedCheckpoint, match="checksum"):
        dict(ckptsvc.open(tmp_path / "run").state_dict())


@pytest.mark.parametrize("wrap", [nn.DataParallel, checkpoint_wrapper, lambda model: model.to(torch.float64)])
def test_wrappers_and_other_dtypes(wrap, tmp_path):
    source, model = small(0), small(1)
    source(torch.randn(4, 3))
    assert opened(source.state_dict(), tmp_path).load_into(wrap(model)) == ([], [])
    torch.testing.assert_close(model.float().state_dict(), source.state_dict(), rtol=0, atol=0)


def test_entries_that_a_hook_computes_go_through_load_state_dict(tmp_path):
    def doubling(seed):
        model = small(seed)
        model.register_state_dict_post_hook(lambda _, found, *__: found.update(twice=found.pop("0.bias") * 2))
        model.register_load_state_dict_pre_hook(lambda _, given, *__: given.update({"0.bias": given.pop("twice") / 2}))
        return model

    opened(doubling(0).state_dict(), tmp_path).load_into(model := doubling(1))
    assert torch.equal(model[0].bias, small(0)[0].bias)


def test_what_does_not_fit_is_named_and_nothing_changes(tmp_path):
    checkpoint = opened(small(0).state_dict(), tmp_path)
    tied, wider, longer = small(1), small(1), small(1).append(nn.Linear(3, 3))
    tied[2].weight, wider[2] = tied[0].weight, nn.Linear(3, 4)
    for model, complaint in [
        (tied, "0.weight and 2.weight .tied in the model"),
        (wider, r"2.weight \(\[3, 3\] saved, \[4, 3\] in the model"),
        (longer, "Missing from the checkpoint: 3.weight.*strict=False"),
        (small(1)[:2], "Not in the model: 2.bias"),
    ]:
        with pytest.raises(ckptsvc.ModelMismatch, match=complaint):
            checkpoint.load_into(model)
        assert torch.equal(model[0].bias, small(1)[0].bias)
    with pytest.raises(ckptsvc.ModelMismatch, match="to_empty"):
        checkpoint.load_into(small(1).to("meta"))
    with pytest.raises(ckptsvc.ModelMismatch, match="Build the model as it was saved"):
        checkpoint.load_into(nn.ModuleDict({"other": small(1)}), strict=False)
    with pytest.raises(ckptsvc.ExportRefused, match="no optimizer state"):
        checkpoint.load_into(model := small(1), torch.optim.AdamW(model.parameters()))
    assert checkpoint.load_into(longer, strict=False) == (["3.weight", "3.bias"], [])
    assert torch.equal(longer[0].bias, small(0)[0].bias)
