"""The engine trains as plain single-process PyTorch does on the same global batch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import runtime
from runtime import collectives
from runtime.accelerator import SideStream
from tests.runtime.reference import (
    DTYPES,
    STAGES,
    EdgeCases,
    Reference,
    Stack,
    nccl_code_path,
    offload,
    seeded,
    settings,
    start,
    tokens_for,
    train_and_compare,
)


def edge_cases(stage, precision="fp32", accumulation=1, **options):
    model = seeded(EdgeCases)
    reference = Reference(model, DTYPES[precision], loss_scale=256 if precision == "fp16" else 1)
    engine = start(model, settings(stage, precision, accumulation, **options))
    trained = [name for name, param in model.named_parameters() if param.requires_grad]
    before = torch.cat([reference.masters[name].detach().flatten() for name in trained])
    train_and_compare(engine, reference, tolerance={"fp32": 2e-5, "bf16": 4e-2, "fp16": 5e-3}[precision])
    # A 16-bit tolerance is as large as an update, so compare the updates themselves as well.
    masters = {name: runtime.utils.safe_get_full_fp32_param(model.get_parameter(name)) for name in trained}
    expected = torch.cat([reference.masters[name].detach().flatten() for name in trained])
    actual = torch.cat([master.flatten() for master in masters.values()])
    assert (actual - expected).norm() < 0.05 * (expected - before).norm()
    if (full := engine.consolidated_state_dict()) is not None:
        assert all(torch.equal(full[name], master.to(DTYPES[precision])) for name, master in masters.items())


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("precision", "accumulation"), [("fp32", 1), ("fp32", 3), ("bf16", 2), ("fp16", 2)])
def test_edge_case_parameters(ranks, size, stage, precision, accumulation):
    ranks(size).run(edge_cases, stage, precision, accumulation)


@pytest.mark.parametrize("stage", STAGES)
def test_fp32_accumulation_of_bf16_gradients(ranks, stage):
    ranks(2).run(edge_cases, stage, "bf16", 3, data_types={"grad_accum_dtype": "fp32"}, communication_data_type="fp32")


@pytest.mark.parametrize(
    "zero",
    [
        {"stage3_param_persistence_threshold": 10},
        {"stage3_param_persistence_threshold": 1e5, "reduce_bucket_size": 5e8},
        {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0, "overlap_comm": False},
        {"stage3_prefetch_bucket_size": 5e7, "stage3_max_live_parameters": 100},
    ],
)
def test_stage_3_tuning_changes_no_result(ranks, zero):
    ranks(2).run(edge_cases, 3, zero=zero)


class LateStream:
    """A side stream that does its work as late as CUDA may: when something waits for it."""

    def __init__(self, device):
        self.queue = []

    def run(self, work):
        self.queue.append(work)

        def wait():
            while work in self.queue:
                with torch.no_grad():
                    self.queue.pop(0)()

        return wait


def with_packed_collectives(stage, stream=SideStream, device="none"):
    with nccl_code_path(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives, "SideStream", stream)
        edge_cases(stage, accumulation=2, zero=offload(device, "", params=stage == 3))


@pytest.mark.parametrize("stage", STAGES)
def test_the_collectives_meant_for_nccl(ranks, stage):
    ranks(3).run(with_packed_collectives, stage)


@pytest.mark.parametrize(("stage", "device"), [(0, "none"), (1, "none"), (2, "cpu"), (3, "none"), (3, "cpu")])
def test_nothing_is_read_or_changed_before_the_side_stream_is_waited_for(ranks, stage, device):
    ranks(2).run(with_packed_collectives, stage, LateStream, device)


def own_experts(training):
    with nccl_code_path():
        model = Stack(depth=2)
        model.forward = lambda tokens: model.layers[dist.get_rank()](torch.ones(16)).sum()
        engine = start(model, settings(3))
    loss = engine(tokens_for(0))
    with pytest.raises(
        runtime.PartitionedParameterError, match=r"rank 0 gathered layers\.0\.weight where rank 1 gathered layers\.1"
    ):
        engine.backward(loss) if training else engine(tokens_for(0))


@pytest.mark.parametrize("training", [True, False])
def test_ranks_that_mix_up_their_weights_as_on_nccl_are_stopped(ranks, training):
    ranks(2).run(own_experts, training)


def wide(stage, precision):
    model = seeded(Stack, 331, 2)
    reference = Reference(model, DTYPES[precision], loss_scale=256 if precision == "fp16" else 1)
    engine = start(model, settings(stage, precision, 2, {"sub_group_size": 20_000}))
    train_and_compare(engine, reference, steps=2, tolerance=1e-6 if precision == "fp32" else 3e-4)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_parameters_large_enough_to_be_sent_unpacked(ranks, stage, precision):
    ranks(3).run(wide, stage, precision)


def hugging_face_model(kind):
    import peft
    import transformers

    if kind.startswith("gpt2"):
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(vocab_size=11, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **sizes)
        model = transformers.GPT2LMHeadModel(config)
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 22, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, **sizes))
    if "checkpoint" in kind:
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in kind})
    if "lora" in kind:
        targets = ["c_attn"] if kind.startswith("gpt2") else ["q_proj", "v_proj"]
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    return model.train()


def language_loss(model, tokens, rank=0):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def hugging_face(stage, kind):
    model = seeded(hugging_face_model, kind)
    reference = Reference(model)
    config = settings(stage, zero={"reduce_bucket_size": 1000, "sub_group_size": 1000})
    train_and_compare(start(model, config), reference, loss_of=language_loss, tolerance=5e-5)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("kind", ["llama", "gpt2 checkpoint", "llama lora"])
def test_hugging_face_models(ranks, size, stage, kind):
    ranks(size).run(hugging_face, stage, kind)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("kind", ["gpt2 reentrant checkpoint", "gpt2 lora checkpoint", "llama lora checkpoint"])
def test_hugging_face_models_under_other_checkpointing(ranks, stage, kind):
    ranks(2).run(hugging_face, stage, kind)


class Recomputed(Stack):
    """Under re-entrant checkpoints, a layer that is called twice gets two gradients in one backward."""

    def forward(self, tokens):
        x = self.layers[0](self.features(tokens))
        for index in (1, 2, 1, 0):
            x = checkpoint(self.layers[index], x, use_reentrant=True)
        return x.square().mean()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, saved, stashed):
        ctx.save_for_backward(x, saved)
        ctx.stashed = stashed
        return x @ saved @ stashed

    @staticmethod
    def backward(ctx, grad):
        x, saved = ctx.saved_tensors
        return grad @ ctx.stashed.T @ saved.T, x.T @ grad @ ctx.stashed.T, (x @ saved).T @ grad


class Custom(Stack):
    def forward(self, tokens):
        return Square.apply(self.layers[0](self.features(tokens)), self.layers[1].weight, self.layers[2].weight).std()


class Sequential(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6, sparse=True)
        self.lstm = nn.LSTM(6, 6, batch_first=True)
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 3, 2))
        self.image = nn.Conv2d(3, 2, 1).to(memory_format=torch.channels_last)

    def forward(self, tokens):
        return self.image(self.conv(self.lstm(self.embed(tokens))[0]).unsqueeze(-1)).square().mean()


class Changing(Stack):
    """Runs other layers, in another order, from one call to the next."""

    def forward(self, tokens, order):
        x = self.features(tokens)
        for index in order:
            x = self.layers[index](x)
        return x.square().mean()


def unusual_graph(stage, build):
    model = seeded(build)
    reference = Reference(model)
    train_and_compare(start(model, settings(stage, accumulation=2)), reference)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("build", [Recomputed, Custom, Sequential])
def test_unusual_graphs(ranks, stage, build):
    ranks(2).run(unusual_graph, stage, build)


def scripted():
    model = seeded(Stack)
    reference = Reference(model)
    model.layers[1] = torch.jit.script(model.layers[1])
    train_and_compare(start(model, settings(3)), reference)


def test_a_torchscript_layer_in_stage_3(ranks):
    ranks(2).run(scripted)


def changing_order(stage):
    model = seeded(Changing, 16, 4)
    reference = Reference(model)
    engine = start(model, settings(stage))
    for step, order in enumerate([(0, 1, 2), (3, 1), (2, 2, 0, 3), (0, 1, 2)]):
        train_and_compare(engine, reference, 1, lambda net, tokens, rank, order=order: net(tokens, order), first=step)


@pytest.mark.parametrize("stage", STAGES)
def test_layers_that_change_between_steps(ranks, stage):
    ranks(2).run(changing_order, stage)


class Optional(Stack):
    def __init__(self):
        super().__init__()
        self.extra = nn.Parameter(torch.randn(16))

    def forward(self, tokens, use_extra, skip):
        x = self.layers[0](self.features(tokens))
        x = x * self.extra if use_extra else x
        branch = self.layers[1](x)
        return self.layers[2](x if skip else branch).square().mean()


def used_on_one_rank(stage, threshold):
    model = seeded(Optional)
    reference = Reference(model)
    engine = start(model, settings(stage, accumulation=2, zero={"stage3_param_persistence_threshold": threshold}))
    train_and_compare(engine, reference, loss_of=lambda net, x, rank: net(x, rank == 1, rank == 0 and not threshold))


@pytest.mark.parametrize(("stage", "threshold"), [(0, 0), (1, 0), (2, 0), (3, 0), (3, 16)])
def test_parameters_that_only_one_rank_uses(ranks, stage, threshold):
    ranks(3).run(used_on_one_rank, stage, threshold)


def penalised(stage):
    model = seeded(Stack)
    reference = Reference(model)

    def loss_of(net, tokens, rank):
        return net(tokens) + 0.01 * sum(param.square().sum() for param in net.parameters())

    train_and_compare(start(model, settings(stage)), reference, loss_of=loss_of)


def test_a_loss_that_uses_parameters_after_forward(ranks):
    ranks(2).run(penalised, 3)


def gradient_penalty(stage):
    model = seeded(Custom)
    reference = Reference(model)

    def loss_of(net, tokens, rank):
        loss = net(tokens)
        (grad,) = torch.autograd.grad(loss, [net.layers[0].weight], create_graph=True)
        return loss + grad.square().sum()

    train_and_compare(start(model, settings(stage)), reference, loss_of=loss_of)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_loss_that_holds_a_gradient(ranks, stage):
    ranks(2).run(gradient_penalty, stage)


def unfreezing(stage):
    model = seeded(Stack)
    model.layers[1].requires_grad_(False)
    reference = Reference(model)
    engine = start(model, settings(stage))
    train_and_compare(engine, reference, steps=2)
    for net in (model, reference.model):
        net.layers[1].requires_grad_(True)
    train_and_compare(engine, reference, steps=2, first=2)


@pytest.mark.parametrize("stage", STAGES)
def test_unfreezing_during_training(ranks, stage):
    ranks(2).run(unfreezing, stage)


def different_seeds(stage):
    reference = Reference(seeded(EdgeCases))
    torch.manual_seed(runtime.comm.get_rank())
    model = EdgeCases()
    model.count += runtime.comm.get_rank()
    train_and_compare(start(model, settings(stage)), reference, steps=1, tolerance=2e-5)
    assert model.count.tolist() == [0, 1, 2]


@pytest.mark.parametrize("stage", STAGES)
def test_every_rank_starts_from_rank_0s_model(ranks, stage):
    ranks(2).run(different_seeds, stage)
