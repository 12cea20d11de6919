"""One run of a small language model, continued by real DeepSpeed, FSDP2, the runtime or the Hugging Face Trainer.

Every step sees the same samples whatever the world size, so the losses of any two runs can be compared.
"""

import json

import accelerate
import deepspeed
import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from deepspeed_training import build_config, prepare_deepspeed, truth
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ckptsvc
import runtime

GLOBAL_BATCH = 6
SIZES = {"hidden_size": 16, "intermediate_size": 23, "num_attention_heads": 2, "num_key_value_heads": 1}
QWEN = transformers.Qwen2Config(vocab_size=31, num_hidden_layers=2, tie_word_embeddings=True, **SIZES)


def build_model(case):
    torch.manual_seed(7 if "load" in case else 0)  # whatever is not restored shows
    if "like_pipeline" in case:
        return without_pipeline(load_file(f"{case['like_pipeline']}/truth.safetensors"))
    config = transformers.AutoConfig.from_pretrained(case["config"]) if "config" in case else QWEN
    if case.get("lora"):
        torch.manual_seed(0)  # the base weights are not saved
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if case.get("like_verl"):
        model.model.register_buffer("replicated", torch.zeros(5, 3))
        model.model.register_buffer("scalar", torch.tensor(0))
    if case.get("lora"):
        torch.manual_seed("load" in case)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    return model


def without_pipeline(truth):
    """The layers of the pipe-z1 fixture, in one module."""
    (vocabulary, width), inner = truth["tied_modules.embed.weight"].shape, len(truth["1.up.weight"])
    blocks = (
        nn.ModuleDict({"norm": nn.LayerNorm(width), "up": nn.Linear(width, inner), "down": nn.Linear(inner, width)})
        for _ in range(3)
    )
    return nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.LayerNorm(width))


def build_optimizer(model, case):
    """A resumed run is given wrong hyperparameters, which the checkpoint must replace."""
    matrices, rest = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0.0, "lr": 3e-3}]
    if "load" in case:
        groups = [{"params": matrices}, {"params": rest}]
    if case.get("one_group"):
        groups = model.parameters()
    return torch.optim.AdamW(groups, lr=0.5 if "load" in case else 1e-2, eps=1e-6)


def losses_of(model, case, update):
    losses = {}
    for step in range(*case["steps"]):
        batch = torch.randint(31, (GLOBAL_BATCH, 8), generator=torch.Generator().manual_seed(step))
        tokens = batch.chunk(dist.get_world_size())[dist.get_rank()]
        update(loss := model(tokens, labels=tokens).loss)
        dist.all_reduce(total := loss.detach().clone())
        losses[step] = total.item() / dist.get_world_size()
    return losses


def with_engine(folder, case):
    model = build_model(case)
    config = build_config(case) | {"train_micro_batch_size_per_gpu": GLOBAL_BATCH // dist.get_world_size()}
    library = runtime if case["trainer"] == "runtime" else deepspeed
    engine, *_ = library.initialize(model=model, optimizer=build_optimizer(model, case), config=config)
    if "load" in case:
        assert engine.load_checkpoint(case["load"])[0]
        assert engine.global_steps == case["steps"][0]
        found = truth(engine, case["stage"]) if library is deepspeed else runtime_state(model)
        if dist.get_rank() == 0:
            save_file(
                {name: value for name, value in found.items() if "inv_freq" not in name}, folder / "loaded.safetensors"
            )
    losses = losses_of(engine, case, lambda loss: (engine.backward(loss), engine.step()))
    engine.save_checkpoint(str(folder / "checkpoint"))
    return losses


def runtime_state(model):
    found = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        found[name] = runtime.utils.safe_get_full_fp32_param(parameter).clone()
        for state in ("exp_avg", "exp_avg_sq"):
            found[f"{name}::{state}"] = runtime.utils.safe_get_full_optimizer_state(parameter, state).clone()
    return found


def with_fsdp2(folder, case):
    model = build_model(case)
    for layer in model.model.layers:
        fully_shard(layer)
    optimizer = build_optimizer(fully_shard(model), case)
    if case.get("by") == "load_into":
        ckptsvc.open(case["load"]).load_into(model, optimizer)
    elif case.get("by") == "load_optimizer":
        ckptsvc.open(case["load"]).load_into(model)
        assert runtime.load_optimizer(optimizer, model, case["load"]) == case["steps"][0]
    elif "load" in case:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=case["load"])
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    losses = losses_of(model, case, lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad()))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / "checkpoint")
    return losses


def with_trainer(folder, case):
    """Under DeepSpeed if the case has a stage, and otherwise under FSDP2. It saves after each step."""
    # Without a GPU, Accelerate takes the run for one process, and allows no FSDP.
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
    accelerate.PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    micro = GLOBAL_BATCH // dist.get_world_size()
    if "stage" in case:
        config = build_config(case) | {"train_micro_batch_size_per_gpu": micro} | case.get("ds_config", {})
        backend = {"deepspeed": config}
    else:
        initialize = accelerate.state.AcceleratorState.__init__

        def with_fsdp(self, *arguments, fsdp_plugin=None, **keywords):
            initialize(self, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
            if plugin := fsdp_plugin or self.__dict__.get("fsdp_plugin"):
                self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, plugin

        accelerate.state.AcceleratorState.__init__ = with_fsdp
        settings = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT", "cpu_ram_efficient_loading": False}
        backend = {"fsdp": True, "fsdp_config": settings | {"sync_module_states": False}, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=micro,
        learning_rate=1e-2,
        weight_decay=0.1,
        adam_epsilon=1e-6,
        max_grad_norm=0,
        optim="adamw_torch",
        save_steps=1,
        logging_steps=1,
        report_to="none",
        **backend,
    )
    tokens = torch.randint(31, (6 * GLOBAL_BATCH, 8), generator=torch.Generator().manual_seed(0))
    samples = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(build_model(case), arguments, train_dataset=samples)
    trainer.train(resume_from_checkpoint=case.get("load"))
    return {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}


def train_all(out, cases):
    prepare_deepspeed()
    trainers = {"deepspeed": with_engine, "runtime": with_engine, "fsdp2": with_fsdp2, "trainer": with_trainer}
    for name, case in cases.items():
        (out / name).mkdir(parents=True, exist_ok=True)
        losses = trainers[case["trainer"]](out / name, case)
        if dist.get_rank() == 0:
            (out / name / "losses.json").write_text(json.dumps(losses))
