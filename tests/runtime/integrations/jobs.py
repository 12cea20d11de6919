"""Ordinary jobs of each trainer. They know nothing of the runtime, and run on whatever `deepspeed` is."""

import argparse
import json
import os
from pathlib import Path
from unittest import mock

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from datasets import Dataset
from lightning.fabric.strategies import DeepSpeedStrategy as FabricStrategy
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainingArguments
from transformers import Trainer as HfTrainer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

VOCABULARY, GLOBAL_BATCH, STEPS = 64, 12, 4
ON_GPU = os.environ["DS_ACCELERATOR"] == "cuda"


def run(out, options):
    out.mkdir(parents=True, exist_ok=True)
    result = globals()[options.pop("job")](out, **options)
    if dist.get_rank() == 0:
        (out / "result.json").write_text(json.dumps(result))


def zero_config(stage, gather=True, **zero):
    """A threshold that partitions the matrices and keeps the norms whole."""
    zero = {"stage": stage, "reduce_bucket_size": 2000, "allgather_bucket_size": 2000, **zero}
    if stage == 3:
        zero = {"stage3_param_persistence_threshold": 100, "stage3_gather_16bit_weights_on_model_save": gather, **zero}
    automatic = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    return {**dict.fromkeys([*automatic, "gradient_clipping"], "auto"), "zero_optimization": zero}


def pretrained(out):
    """Call this before a stage 3 config makes transformers partition every new model."""
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=VOCABULARY, pad_token_id=0, eos_token_id=1, initializer_range=0.1, **sizes)
        LlamaForCausalLM(config).save_pretrained(out / "pretrained")
    dist.barrier()
    # Without a GPU, Accelerate picks no backend for DeepSpeed, and each rank would believe that it is alone.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="nccl" if ON_GPU else "gloo")
    return lambda: AutoModelForCausalLM.from_pretrained(out / "pretrained", dtype=torch.float32)


def token_rows(count, length=8):
    starts = torch.randint(VOCABULARY, (count, 1), generator=torch.Generator().manual_seed(count))
    return 2 + (starts + torch.arange(length)) % (VOCABULARY - 2)


def arguments(out, config, **more):
    return {
        "output_dir": str(out),
        "deepspeed": config,
        "accelerator_config": {"use_configured_state": True},
        "per_device_train_batch_size": GLOBAL_BATCH // (2 * dist.get_world_size()),
        "gradient_accumulation_steps": 2,
        "max_steps": STEPS,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,  # so that rounding noise does not decide the sign of an update
        "max_grad_norm": 0.5,
        "bf16": False,
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    } | more


def history(trainer):
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {key: [float(entry[key]) for entry in steps] for key in ("loss", "grad_norm", "learning_rate")}


def trainer(out, stage, lora=None, resume=None, gather=True, new_tokens=0):
    load = pretrained(out)
    adam = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto") | {"torch_adam": True}
    schedule = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    config = zero_config(stage, gather, reduce_bucket_size="auto") | {
        "optimizer": {"type": "AdamW", "params": adam},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
    }
    more = {"warmup_steps": 2, "weight_decay": 0.1, "gradient_checkpointing": True, "save_strategy": "steps"}
    args = TrainingArguments(**arguments(out, config, train_sampling_strategy="sequential", save_steps=2, **more))
    model = load()
    if new_tokens:
        model.resize_token_embeddings(VOCABULARY + new_tokens)
    if lora is not None:
        torch.manual_seed(1)
        model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM", **lora))
    rows = [{"input_ids": row, "labels": row} for row in token_rows(GLOBAL_BATCH * STEPS)]
    running = HfTrainer(model=model, args=args, train_dataset=rows)
    running.train(resume_from_checkpoint=resume)
    result = history(running) | {"eval_loss": [running.evaluate(rows[:GLOBAL_BATCH])["eval_loss"]]}
    running.save_model(str(out / "final"))
    return result


def accelerate_loop(out, stage):
    load = pretrained(out)
    plugin = DeepSpeedPlugin(hf_ds_config=zero_config(stage) | {"gradient_clipping": 0.5}, zero3_init_flag=stage == 3)
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
    model = load()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, DataLoader(token_rows(24), 2), scheduler
    )
    result = {"loss": [], "grad_norm": []}

    def epoch():
        for tokens in loader:
            with accelerator.accumulate(model):
                loss = model(tokens, labels=tokens).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    result["grad_norm"].append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                scheduler.step()
                model.zero_grad()
            result["loss"].append(loss.item())

    epoch()
    accelerator.save_state(out / "state")
    prompt = token_rows(1).to(accelerator.device)
    tokens = accelerator.unwrap_model(model).generate(prompt, max_new_tokens=5 - 3 * dist.get_rank(), do_sample=False)
    epoch()
    accelerator.load_state(out / "state")
    epoch()
    state = accelerator.get_state_dict(model) or {}
    return result | {"generated": tokens[0].tolist(), "weights": [float(value.norm()) for value in state.values()]}


def trl_job(out, stage, method, lora=False, **zero):
    load = pretrained(out)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    texts = [[f" w{token}" for token in row] for row in token_rows(GLOBAL_BATCH * STEPS).tolist()]
    prompts, endings = ["".join(text[:4]) for text in texts], ["".join(text[4:]) for text in texts]
    common = arguments(out, zero_config(stage, **zero), max_steps=3)
    more = {"processing_class": tokenizer, "peft_config": LoraConfig(r=4, target_modules=["q_proj"]) if lora else None}
    if method == "sft":
        kind, args, columns = SFTTrainer, SFTConfig(**common), {"prompt": prompts, "completion": endings}
    elif method == "dpo":
        kind, args = DPOTrainer, DPOConfig(**common, sync_ref_model=not lora, ref_model_sync_steps=2)
        columns = {"prompt": prompts, "chosen": endings, "rejected": endings[::-1]}
        more["ref_model"] = None if lora else load()
    else:
        kind, columns = GRPOTrainer, {"prompt": prompts}
        args = GRPOConfig(**common, num_generations=3, max_completion_length=4, beta=0.1)
        more["reward_funcs"] = lambda completion_ids, **_: [sum(ids) / 100 for ids in completion_ids]
    model = load()
    torch.manual_seed(1)
    running = kind(model=model, args=args, train_dataset=Dataset.from_dict(columns), **more)
    running.train()
    return history(running)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8))


def features():
    return TensorDataset(torch.sin(token_rows(16).float()))


class Autoencoder(lightning.LightningModule):
    def __init__(self, options, folder, dtype=torch.float32):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.losses = None, []

    def configure_model(self):
        if self.net is None:
            self.net = network()

    def training_step(self, batch):
        self.losses.append((loss := (self.net(batch[0]) - batch[0]).square().mean()).item())
        return loss

    def test_step(self, batch):
        self.log("test_loss", (self.net(batch[0]) - batch[0]).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.options.lr, eps=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def on_any_device(strategy):
    """Lightning refuses DeepSpeed on a CPU, and real DeepSpeed then trips over a device without an index."""

    class Strategy(strategy):
        def setup_environment(self):
            super(strategy, self).setup_environment()

        root_device = torch.device("cuda" if ON_GPU else "cpu", 0)

    mock.patch(f"{strategy.__module__}._validate_device_index_selection").start()
    return strategy if ON_GPU else Strategy


def lightning_job(out, stage):
    def new_trainer(epochs):
        config = {"zero_optimization": zero_config(stage)["zero_optimization"], "zero_allow_untested_optimizer": True}
        return lightning.Trainer(
            accelerator="cuda" if ON_GPU else "cpu",
            devices=dist.get_world_size(),
            strategy=on_any_device(DeepSpeedStrategy)(config=config),
            callbacks=[ModelCheckpoint(out, "{epoch}")],
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.1,
            logger=False,
            enable_progress_bar=False,
        )

    first, resumed = (Autoencoder(argparse.Namespace(lr=0.05), Path("data")) for _ in range(2))
    loader, running = DataLoader(features(), 2), new_trainer(1)
    running.fit(first, loader)
    running.save_checkpoint(out / "after-fit.ckpt")
    running = new_trainer(2)
    running.fit(resumed, loader, ckpt_path=out / "epoch=0.ckpt")
    (tested,) = running.test(resumed, loader, ckpt_path="best", verbose=False)
    if dist.get_rank() == 0:
        convert_zero_checkpoint_to_fp32_state_dict(out / "after-fit.ckpt", out / "single.pt")
    return {"loss": first.losses, "resumed": resumed.losses, "test_loss": [tested["test_loss"]]}


def fabric_job(out, stage):
    strategy = on_any_device(FabricStrategy)(stage=stage, reduce_bucket_size=2000, allgather_bucket_size=2000)
    fabric = lightning.Fabric(accelerator="cuda" if ON_GPU else "cpu", strategy=strategy, devices=dist.get_world_size())
    fabric.launch()
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-4))
    loader, losses = fabric.setup_dataloaders(DataLoader(features(), 2)), []
    state = {"model": model, "optimizer": optimizer, "epoch": 0}
    for action in (fabric.save, fabric.load, None):
        for (batch,) in loader:
            loss = (model(batch) - batch).square().mean()
            fabric.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        state["epoch"] += 1
        if action:
            action(out / "state.ckpt", state)
    return {"loss": losses, "epoch": [state["epoch"]]}
