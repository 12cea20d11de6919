"""Checkpoints with the metadata of frontier runs, which take little room on disk."""

import argparse
import io
import json
import math
import pickle
from collections import OrderedDict
from unittest import mock

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)


def write_dcp(folder, names, ranks, rows=2, columns=4, linked=False):
    """Each tensor is split by rows, as FSDP does, and rank r's chunk is filled with r.

    With `linked`, all ranks' files are hard links to one of zeros.
    """
    folder.mkdir(parents=True)
    shape, storage = (rows * ranks, columns), {}
    listed = {name: TensorStorageMetadata(TensorProperties(torch.float32), torch.Size(shape), []) for name in names}
    for rank in range(ranks):
        torch.save(torch.full((rows, columns), 0.0 if linked else float(rank)), chunk := io.BytesIO())
        file, length, corner = f"__{rank}_0.distcp", chunk.tell(), (rank * rows, 0)
        if linked and rank:
            (folder / file).hardlink_to(folder / "__0_0.distcp")
        else:
            (folder / file).write_bytes(chunk.getvalue() * len(names))
        for number, name in enumerate(names):
            listed[name].chunks.append(ChunkStorageMetadata(torch.Size(corner), torch.Size((rows, columns))))
            received = name[:1] + name[1:]  # each rank sends its own copy of the name, so the pickle repeats it
            storage[MetadataIndex(received, corner, rank)] = _StorageInfo(file, number * length, length)
    paths = {name: tuple(name.split(".", 1)) if name.startswith("model.") else (name,) for name in names}
    (folder / ".metadata").write_bytes(pickle.dumps(Metadata(listed, paths, storage), 4))
    return folder


def write_megatron(folder, tensors, ranks):
    """`torch_dist` without an optimizer, as linked files of zeros."""
    names = [f"decoder.layers.{n}.self_attention.linear_proj.weight" for n in range(tensors)]
    write_dcp(folder, names, ranks, linked=True)
    torch.save({"args": argparse.Namespace(num_layers=tensors), "iteration": 3}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    return folder


def deepseek_v3_shapes(layers=58):
    """Its layers of 256 experts, which are 44,602 of its 45,000 tensors and 654B of its parameters."""
    shapes = {}
    for layer in range(layers):
        shapes[f"model.layers.{layer}.mlp.gate.weight"] = (256, 7168)
        for expert in range(256):
            for name, shape in (("gate", (2048, 7168)), ("up", (2048, 7168)), ("down", (7168, 2048))):
                shapes[f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight"] = shape
    return shapes


def write_stage3(run, shapes, ranks):
    """A stage 3 run of zeros. Its optimizer files are sparse, and ranks on the same GPU of a node share a hard link."""
    folder = run / "global_step3"
    folder.mkdir(parents=True)
    (run / "latest").write_text(folder.name)
    about = {"ds_config": {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}, "ds_version": "0.20.3"}
    length = sum(math.ceil(math.prod(shape) / ranks) for shape in shapes.values())
    state = {"step": 3, "exp_avg": torch.empty(length), "exp_avg_sq": torch.empty(length)}  # never touched
    inner = {"state": {0: state}, "param_groups": [{"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "params": [0]}]}
    own = {"partition_count": ranks, "optimizer_state_dict": inner, "fp32_flat_groups": [torch.empty(length)]}
    module = OrderedDict((name, torch.empty(0, dtype=torch.bfloat16)) for name in shapes)
    owners = (".".join(parts[:n]) for parts in (name.split(".") for name in shapes) for n in range(len(parts)))
    module._metadata = OrderedDict((owner, {"version": 1}) for owner in dict.fromkeys(owners))
    sizes = OrderedDict((name[:1] + name[1:], torch.Size(shape)) for name, shape in shapes.items())
    model = {"module": module, "param_shapes": [sizes], "global_steps": 3, "dp_world_size": ranks, **about}

    saved = run / "archive.pt"  # a name that says nothing of a rank, since the zip remembers it

    def link_as(names):
        for name in names:
            (folder / name).hardlink_to(saved)
        saved.unlink()

    with torch.serialization.skip_data():
        torch.save({"optimizer_state_dict": {"zero_stage": 3, **own}, **about}, saved)
    link_as(f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(ranks))
    for gpu in range(min(8, ranks)):
        with mock.patch.object(torch.serialization, "location_tag", lambda _, gpu=gpu: f"cuda:{gpu}"):
            torch.save(model, saved)
        link_as(f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(gpu, ranks, 8))
    return run
