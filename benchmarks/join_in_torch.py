"""A baseline: load a checkpoint's weights with torch, join them, and save them as fp32 safetensors.

    python benchmarks/join_in_torch.py megatron|verl STEP OUT

It does less than a real converter, which would also import transformers and build the model. For Megatron it reads
the bf16 weights, which are half the bytes of the fp32 masters, and only unstacks the layers.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor
from safetensors.torch import save_file


def verl(step: Path) -> dict[str, torch.Tensor]:
    paths = sorted(step.glob("model_world_size_*.pt"), key=lambda path: int(path.stem.rpartition("_")[2]))
    with ThreadPoolExecutor() as pool:
        ranks = list(pool.map(lambda path: torch.load(path, weights_only=False), paths))
    return {name: torch.cat([rank.pop(name)._local_tensor for rank in ranks]) for name in list(ranks[0])}


def megatron(step: Path) -> dict[str, torch.Tensor]:
    listed = dcp.FileSystemReader(step).read_metadata().state_dict_metadata
    stacked = {
        name: torch.empty(entry.size)
        for name, entry in listed.items()
        if name.startswith(("embedding.", "decoder.", "output_layer."))
    }
    dcp.load(stacked, checkpoint_id=step, no_dist=True)
    weights = {name: tensor for name, tensor in stacked.items() if ".layers." not in name}
    for name in stacked.keys() - weights.keys():
        weights |= {name.replace(".layers.", f".layers.{at}."): layer for at, layer in enumerate(stacked[name])}
    return weights


save_file({"megatron": megatron, "verl": verl}[sys.argv[1]](Path(sys.argv[2])), sys.argv[3])
