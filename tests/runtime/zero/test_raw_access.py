"""Code that torch's Python layer does not see: extensions, raw pointers, writes through `data`, and the compiler."""

import ctypes

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import runtime
from runtime import utils, zero
from tests.runtime.reference import (
    STAGES,
    Reference,
    Stack,
    offload,
    seeded,
    settings,
    start,
    tokens_for,
    train,
    train_and_compare,
)
from tests.runtime.zero.test_stage3 import gathered_state


def read_at(address, shape):
    values = (ctypes.c_float * shape.numel()).from_address(address)
    return torch.frombuffer(values, dtype=torch.float32).view(shape).clone()


def read_as_cpp(tensor):
    """A C++ extension gets the tensor itself, without `__torch_function__`, and reads its memory."""
    with torch._C.DisableTorchFunctionSubclass():
        address, strides = tensor.data_ptr(), tensor.stride()
    assert strides == (16, 1)
    return read_at(address, tensor.shape)


def read_as_triton(tensor):
    return read_at(tensor.data_ptr(), tensor.shape)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, read):
        ctx.save_for_backward(x)
        ctx.weight, ctx.read = weight, read
        return (x @ read(weight).T).square().mean()

    @staticmethod
    def backward(ctx, grad):
        (x,), weight = ctx.saved_tensors, ctx.read(ctx.weight)
        inner = grad * 2 * (x @ weight.T) / x.numel()
        return inner @ weight, inner.T @ x, None


class WithKernel(Stack):
    def __init__(self):
        super().__init__(depth=2)
        self.stored = [self.layers[1].weight]

    def forward(self, tokens, access=None, read=None):
        x = self.layers[0](self.features(tokens))
        if access is None:
            return x
        return Kernel.apply(x, self.layers[1].weight if access == "attribute" else self.stored[0], read)


def another_modules_weight(access, read):
    model = seeded(WithKernel)
    reference = Reference(model)
    if access == "registered":
        zero.register_external_parameter(model, model.stored[0])

    def loss_of(net, tokens, rank):
        if access == "after forward":
            return Kernel.apply(net(tokens), net.layers[1].weight, read)
        return net(tokens, access, read)

    train_and_compare(start(model, settings(3)), reference, loss_of=loss_of)


@pytest.mark.parametrize(
    ("access", "read"),
    [
        ("attribute", read_as_cpp),
        ("registered", read_as_cpp),
        ("stored", read_as_triton),
        ("after forward", read_as_triton),
    ],
)
def test_a_kernel_gets_the_real_weight_of_another_module(ranks, access, read):
    ranks(2).run(another_modules_weight, access, read)


def cannot_be_gathered():
    engine = start(seeded(WithKernel), settings(3))
    with pytest.raises(runtime.PartitionedParameterError, match=r"layers\.1\.weight.*data_ptr"):
        engine.module.stored[0].data_ptr()
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        engine(tokens_for(0), "stored", read_as_cpp)


def test_the_placeholders_address_is_never_given_out(ranks):
    ranks(2).run(cannot_be_gathered)


def written_through_data(stage, precision, folder):
    zero_block = {"stage3_param_persistence_threshold": 1000} | (offload("nvme", folder, False) if folder else {})
    model = seeded(Stack)
    engine = start(model, settings(stage, precision, zero=zero_block, optimizer={"type": "SGD", "params": {"lr": 0}}))
    weight, bias = model.layers[0].weight, model.layers[0].bias
    view, expected = weight.data, utils.safe_get_full_fp32_param(weight) * 1.001  # more precise than the weight
    utils.safe_set_full_fp32_param(weight, expected)
    for row in (3, 12):
        view[row] = expected[row] = 0.5
        train(engine, 1)
        assert weight[row].tolist() == [0.5] * 16
    assert_close(utils.safe_get_full_fp32_param(weight), expected, rtol=0, atol=0)
    bias.data.fill_(2)
    assert utils.safe_get_full_fp32_param(bias).tolist() == [2] * 16


@pytest.mark.parametrize(
    ("stage", "precision", "offloaded"), [*((stage, "bf16", False) for stage in STAGES), (2, "fp32", True)]
)
def test_a_write_through_data_survives_the_update(ranks, tmp_path, stage, precision, offloaded):
    ranks(2).run(written_through_data, stage, precision, tmp_path if offloaded else None)


class InitializedLater(Stack):
    def __init__(self):
        super().__init__()
        for _ in range(3):
            self.layers.append(nn.utils.skip_init(nn.Linear, 16, 16))
        self.kinds = [(layer.weight.dtype, layer.weight.device) for layer in self.layers]
        self.were_partitioned = [hasattr(layer.weight, "ds_id") for layer in self.layers]
        for param in self.parameters():
            noise = torch.randn_like(param)
            param.data.copy_(noise + torch.ones_like(param) / 3)


def initialized_later():
    plain = seeded(InitializedLater)
    with zero.Init(dtype=torch.bfloat16):
        model = seeded(InitializedLater)
    assert model.kinds == plain.kinds
    assert model.were_partitioned[:4] == [True] * 4
    assert all(hasattr(param, "ds_id") and param.dtype == torch.bfloat16 for param in model.parameters())
    assert_close(gathered_state(model), plain.bfloat16().state_dict(), rtol=0, atol=0)


def test_init_handles_like_functions_and_skip_init(ranks):
    ranks(2).run(initialized_later)


def compiled_later():
    for compile_it in (
        lambda engine: torch.compile(engine, backend="eager"),
        lambda engine: torch.compile(engine.module, backend="eager"),
        lambda engine: engine.module.layers[1].compile(backend="eager") or engine,
    ):
        torch.compiler.reset()
        compiled = compile_it(start(seeded(Stack), settings(3)))
        with pytest.raises(runtime.ConfigError, match=r"torch\.compile"):
            compiled(tokens_for(0))


def test_compiling_after_initialize_is_refused_in_stage_3(ranks):
    ranks(1).run(compiled_later)


def compiled_where_it_works(stage):
    torch.compiler.reset()
    model = seeded(Stack)
    reference, engine = Reference(model), start(model, settings(stage))
    if stage == 3:  # the hooks stay outside of it
        model.layers[1].forward = torch.compile(model.layers[1].forward, backend="aot_eager")
    else:
        engine.compile(backend="aot_eager")
    train_and_compare(engine, reference)


@pytest.mark.parametrize("stage", [2, 3])
def test_compiled_code_that_holds_no_gather(ranks, stage):
    ranks(2).run(compiled_where_it_works, stage)


def sharded_by_fsdp2():
    with pytest.raises(runtime.ConfigError, match=r"layers\.0\.weight is a DTensor"):
        start(fully_shard(Stack()), settings(2))


def test_dtensor_parameters_are_refused(ranks):
    ranks(2).run(sharded_by_fsdp2)


class WithLogits(Stack):
    def forward(self, tokens):
        logits = self.layers[0](self.features(tokens))
        return {"loss": logits.square().sum(), "logits": logits}


def gradient_of_an_output():
    output = start(seeded(WithLogits), settings(3))(tokens_for(0))
    assert_close(torch.autograd.grad(output["loss"], output["logits"])[0], 2 * output["logits"])


def test_the_loss_can_be_differentiated_by_another_output(ranks):
    ranks(1).run(gradient_of_an_output)
