"""One rank of the training benchmark: step time and memory of one engine on a Llama of 47 M parameters.

train.py starts it with the workload, the engine (ddp, fsdp2, deepspeed:STAGE or runtime:STAGE[:cpu|nvme]) and a
scratch folder.
"""

import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

VOCABULARY = 8000
ADAMW = {"lr": 1e-4, "weight_decay": 0.01}
DEVICE = os.environ.get("DS_ACCELERATOR", "cpu")


class Workload(NamedTuple):
    batch: tuple[int, int]  # sequences and their length, on each rank
    warm_up_steps: int
    timed_steps: int


WORKLOADS = {
    "64-tokens": Workload((1, 64), 2, 7),  # so few that the engine's own work (collectives, copies, the update) shows
    "1024-tokens": Workload((4, 256), 1, 2),
    "trainer": Workload((1, 64), 2, 5),
    "gpu": Workload((8, 1024), 5, 20),
}
Step = Callable[[torch.Tensor], torch.Tensor]


class Clock:
    """Wall and CPU time of each step. CPU time includes gloo's threads, and depends less on what else is running."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, float]] = []

    def mark(self) -> None:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        self.marks.append((time.perf_counter(), time.process_time()))

    def medians(self, last: int) -> dict[str, float]:
        steps = torch.tensor(self.marks, dtype=torch.float64).diff(dim=0)[-last:]
        return dict(zip(("step_s", "cpu_s"), map(statistics.median, steps.T.tolist()), strict=True))


def zero_config(folder: str, package: str, stage: str, offload: str = "none") -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": int(stage)}
    if package == "deepspeed":  # its default buckets are sized for GPUs, and these serve it better on a CPU
        zero |= {"reduce_bucket_size": 5_000_000, "allgather_bucket_size": 5_000_000}
    if offload != "none":
        block = {"device": offload, "nvme_path": folder}
        zero |= {"offload_optimizer": block, "offload_param": block if stage == "3" else {}}
    return {"optimizer": {"type": "AdamW", "params": dict(ADAMW)}, "zero_optimization": zero}


def zero_step(model: Any, config: dict[str, Any]) -> Step:
    import deepspeed

    config["train_micro_batch_size_per_gpu"] = 1
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = engine(tokens, labels=tokens, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


def torch_step(model: Any, kind: str) -> Step:
    if kind == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        for module in (*model.model.layers, model):
            fully_shard(module)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model.to(DEVICE), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def build_model() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "num_hidden_layers": 12, "intermediate_size": 1408, "num_attention_heads": 8}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes))


def run_loop(step: Step, workload: Workload, clock: Clock) -> float:
    torch.manual_seed(1 + dist.get_rank())
    clock.mark()
    for _ in range(workload.warm_up_steps + workload.timed_steps):
        loss = step(torch.randint(VOCABULARY, workload.batch).to(DEVICE))
        clock.mark()
    return loss.item()


def run_trainer(model: Any, config: dict[str, Any], workload: Workload, clock: Clock, folder: str) -> float:
    from accelerate import PartialState
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Timing(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.mark()

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")  # without a GPU, Accelerate picks no backend for DeepSpeed
    steps, (sequences, length) = workload.warm_up_steps + workload.timed_steps, workload.batch
    args = TrainingArguments(
        folder,
        deepspeed=config | {"train_micro_batch_size_per_gpu": "auto"},
        accelerator_config={"use_configured_state": True},
        per_device_train_batch_size=sequences,
        max_steps=steps,
        learning_rate=ADAMW["lr"],
        weight_decay=ADAMW["weight_decay"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    rows = torch.randint(VOCABULARY, (steps * sequences * dist.get_world_size(), length))
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    return Trainer(model, args, train_dataset=dataset, callbacks=[Timing()]).train().training_loss


def measure(name: str, engine: str, folder: str) -> dict[str, float]:
    workload, clock = WORKLOADS[name], Clock()
    kind, *options = engine.split(":")
    if kind == "runtime":
        import runtime

        runtime.replace_deepspeed()
    if name == "trainer":
        loss = run_trainer(build_model(), zero_config(folder, kind, *options), workload, clock, folder)
    elif options:
        loss = run_loop(zero_step(build_model(), zero_config(folder, kind, *options)), workload, clock)
    else:
        loss = run_loop(torch_step(build_model(), kind), workload, clock)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else resident
    return clock.medians(workload.timed_steps) | {"peak_mb": peak // 2**20, "loss": loss}


if __name__ == "__main__":
    torch.set_num_threads(1)
    workload_name, engine_name, shared_folder = sys.argv[1:]
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{shared_folder}/store", timedelta(minutes=10), ranks, rank)
    figures = measure(workload_name, engine_name, shared_folder)
    if rank == 0:
        Path(shared_folder, "result.json").write_text(json.dumps(figures))
    dist.barrier()
    dist.destroy_process_group()
