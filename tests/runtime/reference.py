"""Small models, and a plain single-process PyTorch reference that the engine is compared with."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import runtime
from runtime import collectives, utils

STAGES = [0, 1, 2, 3]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ADAMW = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}  # this eps keeps rounding noise from deciding an update's sign


class EdgeCases(nn.Module):
    """Every kind of parameter that sharding gets wrong easily."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.twice = nn.Linear(7, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.norm = nn.LayerNorm(7)
        self.attention = nn.MultiheadAttention(7, 1, batch_first=True)  # uses out_proj without calling it
        self.borrowed = nn.Linear(7, 7, bias=False)
        self.hidden_reference = [self.borrowed.weight]
        self.listed = nn.ParameterList([torch.randn(7), torch.randn(2)])
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.tiny = nn.Linear(1, 1)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Linear(5, 3)
        self.register_buffer("count", torch.arange(3))

    def forward(self, tokens):
        x = self.twice(torch.tanh(self.twice(self.embed(tokens))))
        x = self.norm(self.frozen(x)) * self.scalar + self.listed[0] * self.listed[1].sum() + self.empty.sum()
        x = x + self.attention(x, x, x)[0] + x @ self.hidden_reference[0].T
        x = x + self.tiny(x.unsqueeze(-1)).squeeze(-1)
        return F.cross_entropy(self.head(0.3 * x).float().flatten(0, 1), tokens.roll(1, 1).flatten())


class Stack(nn.Module):
    def __init__(self, width=16, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def features(self, tokens):
        first = self.layers[0].weight
        return torch.sin(tokens.reshape(-1, 1) + torch.arange(first.shape[1], device=tokens.device)).to(first.dtype)

    def forward(self, tokens):
        x = self.features(tokens)
        for layer in self.layers:
            x = torch.tanh(layer(x))
        return (x.float() - 0.5).square().mean()


def seeded(build, *args, **kwargs):
    torch.manual_seed(0)
    return build(*args, **kwargs)


def tokens_for(step, micro=0, rank=None):
    rank = dist.get_rank() if rank is None else rank
    return torch.randint(11, (2, 5), generator=torch.Generator().manual_seed(1000 * step + 10 * micro + rank))


def settings(stage, precision="fp32", accumulation=1, zero=None, **top):
    """Buckets so small that tiny models have many, and every stage 3 parameter partitioned."""
    tiny = {"reduce_bucket_size": 100, "stage3_prefetch_bucket_size": 150, "stage3_param_persistence_threshold": 0}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": stage, "sub_group_size": 64, **tiny, **(zero or {})},
    }
    if precision != "fp32":
        config[precision] = {"enabled": True, **({"initial_scale_power": 8} if precision == "fp16" else {})}
    return config | top


def offload(device, folder, params=True):
    block = {"device": device, "nvme_path": str(folder)}
    return {"offload_optimizer": block, **({"offload_param": block} if params else {})}


@contextmanager
def nccl_code_path():
    """Engines that are made in this block use the collectives of a GPU run, on gloo."""
    with mock.patch.object(collectives, "PeerToPeerCollectives", collectives.Collectives):
        yield


def start(model, config, **options):
    return runtime.initialize(model=model, config=config, **options)[0]


def train(engine, steps, first=0):
    for step in range(first, first + steps):
        for micro in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(tokens_for(step, micro).to(engine.device)))
            engine.step()


class Reference:
    """Plain PyTorch on the global batch, with fp32 masters beside a 16-bit model if asked."""

    def __init__(self, model, dtype=torch.float32, optimizer=None, clip=1.0, loss_scale=1.0):
        self.model = copy.deepcopy(model)
        for param in self.model.parameters():
            param.data = param.data.to(dtype)
        self.params = dict(self.model.named_parameters())
        self.masters = {name: nn.Parameter(p.detach().float().clone()) for name, p in self.params.items()}
        self.optimizer = (optimizer or (lambda named: torch.optim.AdamW(named.values(), **ADAMW)))(self.masters)
        self.clip, self.loss_scale = clip, loss_scale

    def backward(self, loss, weight):
        (loss * weight * self.loss_scale).backward()
        for name, param in self.params.items():
            if param.grad is not None:
                master, grad = self.masters[name], param.grad.to_dense().float() / self.loss_scale
                master.grad, param.grad = grad if master.grad is None else master.grad + grad, None

    def step(self):
        norm = nn.utils.clip_grad_norm_(self.masters.values(), self.clip or float("inf"))
        self.optimizer.step()
        self.optimizer.zero_grad()
        for name, param in self.params.items():
            param.data.copy_(self.masters[name])
        return norm.item()


def train_and_compare(engine, reference, steps=3, loss_of=None, tolerance=1e-5, after_step=None, first=0):
    """Train both, comparing loss, gradients, norm, weights and optimizer states at every step."""
    loss_of = loss_of or (lambda model, tokens, rank: model(tokens))
    size, accumulation = dist.get_world_size(), engine.gradient_accumulation_steps()
    params = dict(engine.module.named_parameters())

    def same(actual, expected, what):
        assert (actual is None) == (expected is None), f"{what}: {actual}, expected {expected}"
        if expected is not None:
            assert_close(actual.cpu(), expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{what}: {text}")

    for step in range(first, first + steps):
        for micro in range(accumulation):
            losses = []
            for rank in range(size):
                losses.append(loss_of(reference.model, tokens_for(step, micro, rank), rank))
                reference.backward(losses[-1], 1 / (size * accumulation))
            loss = loss_of(engine, tokens_for(step, micro).to(engine.device), dist.get_rank())
            same(loss.detach(), losses[dist.get_rank()].detach(), f"loss at step {step}")
            engine.backward(loss)
            if micro == accumulation - 1:
                for name, grad in zip(params, utils.safe_get_full_tensors(params.values(), "grad"), strict=True):
                    same(grad, reference.masters[name].grad, f"gradient of {name} at step {step}")
            engine.step()
        assert engine.was_step_applied()
        same(torch.tensor(engine.get_global_grad_norm()), torch.tensor(reference.step()), "gradient norm")
        if after_step:
            after_step()
        for name, master in zip(params, utils.safe_get_full_tensors(params.values()), strict=True):
            same(
                master,
                reference.masters[name].detach() if params[name].requires_grad else None,
                f"{name} at step {step}",
            )
    for name, param in params.items():
        for key, value in reference.optimizer.state.get(reference.masters[name], {}).items():
            if isinstance(value, torch.Tensor):
                same(utils.safe_get_full_optimizer_state(param, key), value, f"{key} of {name}")
    if (full := engine.consolidated_state_dict()) is not None:
        assert_close(full, reference.model.state_dict(), rtol=tolerance, atol=tolerance)
