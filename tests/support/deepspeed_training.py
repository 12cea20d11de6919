"""What each rank of deepspeed_writer.py runs."""

import json

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

VOCABULARY = 31


class Awkward(nn.Module):
    """Prime sizes, so that no shard ends where a parameter does, and whichever oddities the case names."""

    def __init__(self, has):
        super().__init__()
        width = 11
        self.embed = nn.Embedding(VOCABULARY, width)
        blocks = [nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 17), nn.Linear(17, width)) for _ in range(3)]
        if "repeated_module" in has:
            blocks[2] = blocks[0]
        if "wrapper" in has:
            blocks[1] = checkpoint_wrapper(blocks[1])
        self.blocks = nn.ModuleList(blocks)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.register_buffer("turned", torch.rand(3, 7).t())
        self.register_buffer("positions", torch.arange(5).expand(2, 5).clone())
        if "tied" in has:
            self.head.weight = self.embed.weight
        if "frozen" in has:
            self.blocks[1].requires_grad_(False)
        if "frozen_embedding" in has:
            self.embed.weight.requires_grad_(False)
        if "fp32_temperature" in has:
            self._keep_in_fp32_modules_strict = ["temperature"]
        if "empty" in has:
            self.nothing, self.nought = nn.Parameter(torch.zeros(0, 4)), nn.Parameter(torch.zeros(3, 0))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits = self.head(hidden).float() * self.temperature.float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


class StandsInForFusedAdam(torch.optim.AdamW):
    """DeepSpeed flattens stage 0 for its FusedAdam, whose kernel would take a compiler and a minute to build."""


def build_model(case):
    if "llama" not in case:
        return Awkward(case.get("has", ()))
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**{"model_type": "llama"} | case["llama"]))


def build_optimizer(model, case):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if case.get("reversed"):
        parameters.reverse()
    groups = [{"params": parameters}]
    if case.get("groups"):
        groups = [
            {"params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.1},
            {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
        ]
    kind = case.get("optimizer", "AdamW")
    return (StandsInForFusedAdam if kind == "fused" else getattr(torch.optim, kind))(groups, lr=case.get("lr", 1e-2))


def build_config(case):
    buckets = {"reduce_bucket_size": 5_000_000, "allgather_bucket_size": 5_000_000}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": case["stage"], **buckets, **case.get("zero", {})},
    }
    if case.get("dtype") == "bf16":
        config["bf16"] = {"enabled": True, **case.get("bf16", {})}
    if case.get("dtype") == "fp16":
        config["fp16"] = {"enabled": True, "loss_scale": 4}
    return config


def gathered(parameter):
    with deepspeed.zero.GatheredParameters([parameter], enabled=hasattr(parameter, "ds_id")):
        return parameter.detach().clone()


def live_state(engine, parameter, stage):
    """A trainable parameter's master and optimizer states, found in the engine's memory."""
    wrapper = engine.optimizer
    if stage == 3:
        names = {name for state in wrapper.optimizer.state.values() for name, value in state.items() if value.dim()}
        states = {name: safe_get_full_optimizer_state(parameter, name) for name in sorted(names)}
        return {"": safe_get_full_fp32_param(parameter), **states}
    if isinstance(wrapper, torch.optim.Optimizer) and not hasattr(wrapper, "optimizer"):
        return {"": parameter, **{name: v for name, v in wrapper.state[parameter].items() if name != "step"}}
    if hasattr(wrapper, "fp32_groups"):
        pairs = zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)
        master = next(m for group, masters in pairs for p, m in zip(group, masters, strict=True) if p is parameter)
        return {"": master, **{name: v for name, v in wrapper.optimizer.state[master].items() if name != "step"}}
    # By address, because DeepSpeed's own getters are wrong under round_robin_gradients.
    flats = wrapper.bit16_groups_flat if stage else wrapper.fp16_groups_flat
    for flat, master in zip(
        flats, wrapper.single_partition_of_fp32_groups if stage else wrapper.fp32_groups_flat, strict=True
    ):
        start = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
        if 0 <= start < flat.numel():
            mine = {"": master.detach(), **{name: v for name, v in wrapper.optimizer.state[master].items() if v.dim()}}
            ranks = [mine] * (dist.get_world_size() if stage else 1)
            if stage:
                dist.all_gather_object(ranks, mine)
            return {name: torch.cat([rank[name] for rank in ranks])[start : start + parameter.numel()] for name in mine}
    raise LookupError


def truth(engine, stage):
    found = {}
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        name = name.replace("_checkpoint_wrapped_module.", "")
        shape = getattr(parameter, "ds_shape", parameter.shape)
        trained = parameter.requires_grad and 0 not in shape
        for state, value in (live_state(engine, parameter, stage) if trained else {"": gathered(parameter)}).items():
            found[f"{name}::{state}" if state else name] = value.detach().float().reshape(shape).clone()
    for name, buffer in engine.module.named_buffers():
        found[name] = (buffer.float() if buffer.is_floating_point() else buffer).contiguous().clone()
    return found


def write_case(out, case):
    torch.manual_seed(case.get("seed", 0))
    model = build_model(case)
    engine, *_ = deepspeed.initialize(model=model, optimizer=build_optimizer(model, case), config=build_config(case))
    torch.manual_seed(100 + dist.get_rank())
    for step in range(1, case.get("steps", 2) + 1):
        tokens = torch.randint(VOCABULARY, (2, 8))
        engine.backward(engine(tokens, labels=tokens).loss if "llama" in case else engine(tokens))
        engine.step()
        if step in case.get("also_save", ()):
            engine.save_checkpoint(str(out / "checkpoint"))
    engine.save_checkpoint(str(out / "checkpoint"))
    found = None if "llama" in case else truth(engine, case["stage"])
    if dist.get_rank() == 0:
        if found is None:
            model.config.to_json_file(out / "checkpoint" / "config.json")
        else:
            save_file(found, out / "truth.safetensors")
        (out / "case.json").write_text(json.dumps({"world_size": dist.get_world_size(), **case}))
    dist.barrier()
    engine.destroy()


def prepare_deepspeed():
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo needs no compiler
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch runs it on any CPU, only slowly
    deepspeed.runtime.engine.FusedAdam = StandsInForFusedAdam
    deepspeed.init_distributed("gloo")


def write_cases(out, cases):
    prepare_deepspeed()
    for name, case in cases.items():
        if "layout" in case:
            from deepspeed_parallel import write_parallel_case

            write_parallel_case(out / name, case)
        else:
            write_case(out / name, case)
