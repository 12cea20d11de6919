"""One rank of the save and load benchmark. Every engine holds the same 47 M-parameter Llama, with fp32 Adam state."""

import importlib
import json
import os
import shutil
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from train_workload import ADAMW, VOCABULARY, build_model

from runtime.offload import FlatBuffer

ROUNDS = 9
Actions = dict[str, Callable[[Path], Any]]
"""In the order in which they run on one folder. What an action returns is called afterwards, and may add a time."""


def loss_of(model: Any) -> torch.Tensor:
    tokens = torch.randint(VOCABULARY, (1, 8))
    return model(tokens, labels=tokens, use_cache=False).loss


def zero_engine(package: str) -> Any:
    model = build_model()
    zero = {"stage": 3, "reduce_bucket_size": 5_000_000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    engine = importlib.import_module(package).initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(loss_of(engine))
    engine.step()
    return engine


def ours() -> Actions:
    engine = zero_engine("runtime")

    def save_in_background(folder: Path) -> Callable[[], float]:
        pending = engine.save_checkpoint(folder, "later", async_save=True)
        return lambda: step_meanwhile(engine, pending)

    return {
        "save": lambda folder: engine.save_checkpoint(folder) and None,
        "load": lambda folder: engine.load_checkpoint(folder) and None,
        "async pause": save_in_background,
    }


def step_meanwhile(engine: Any, pending: Any) -> float:
    """A part of the copy runs beside the next step. Returns how long that step had to wait for it."""
    waited, wait = [0.0], FlatBuffer.wait_for_copy

    def timed(buffer: FlatBuffer) -> None:
        began = time.perf_counter()
        wait(buffer)
        waited.append(time.perf_counter() - began)

    with mock.patch.object(FlatBuffer, "wait_for_copy", timed):
        engine.backward(loss_of(engine))
        engine.step()
    pending.wait()
    return sum(waited)


def deepspeed() -> Actions:
    importlib.import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False  # needs a compiler
    engine = zero_engine("deepspeed")

    def save(folder: Path) -> None:
        engine.save_checkpoint(str(folder))
        for path in folder.glob(f"*/*zero_pp_rank_{dist.get_rank()}_*"):  # the other two fsync by themselves
            with path.open("rb") as file:
                os.fsync(file.fileno())

    return {"save": save, "load": lambda folder: engine.load_checkpoint(str(folder)) and None}


def distributed_checkpoint() -> Actions:
    model = build_model()
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def load(folder: Path) -> None:
        dcp.load(loaded := state(), checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])

    return {
        "save": lambda folder: dcp.save(state(), checkpoint_id=folder) and None,
        "load": load,
        "async pause": lambda folder: dcp.async_save(state(), checkpoint_id=folder / "later").result,
    }


def measure(scratch: Path) -> dict[str, dict[str, float]]:
    """Medians of the slower rank's time. The engines take turns, and the first round only warms up."""
    engines = {"runtime": ours(), "DeepSpeed": deepspeed(), "DCP": distributed_checkpoint()}
    seconds: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in engines}
    for _ in range(1 + ROUNDS):
        for name, actions in engines.items():
            for action, run in actions.items():
                dist.barrier()
                began = time.perf_counter()
                finish = run(scratch / "run")
                taken = torch.tensor(time.perf_counter() - began)
                if finish and isinstance(further := finish(), float):
                    taken += further
                dist.all_reduce(taken, dist.ReduceOp.MAX)
                seconds[name][action].append(taken.item())
            if dist.get_rank() == 0:
                shutil.rmtree(scratch / "run")
                os.sync()
    return {
        name: {action: statistics.median(all[1:]) for action, all in times.items()} for name, times in seconds.items()
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    shared_folder = sys.argv[1]
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{shared_folder}/store", timedelta(minutes=5), ranks, rank)
    figures = measure(Path(shared_folder))
    if rank == 0:
        Path(shared_folder, "result.json").write_text(json.dumps(figures))
    dist.barrier()
    dist.destroy_process_group()
