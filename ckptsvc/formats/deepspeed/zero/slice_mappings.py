"""Partitioned optimizers whose model files have no `param_shapes`. The ranks' `param_slice_mappings` give the names.

This is the case for a bf16 pipeline without ZeRO, and for a mixture of experts from older releases.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ....catalog import WEIGHT
from ...torchfile import Opaque, fields
from ...torchfile.values import is_count
from ..contents import ShardContents
from ..files.model_file import ModelFile
from ..files.optimizer_file import OptimizerFile
from .partitions import plan_concatenated, round_robin_order


def shapes_from_module(model: ModelFile, ranks: Sequence[OptimizerFile]) -> list[fields.Shapes] | None:
    """None unless the names fill each group exactly. Older releases record none, or only some of the experts'."""
    first = ranks[0]
    if not all(type(rank.slices) is list and len(rank.slices) == len(first.buffers) for rank in ranks):
        return None
    reordered = first.stage is not None and fields.lookup(model.config, "zero_optimization", "round_robin_gradients")
    all_shapes = []
    for number, buffer in enumerate(first.buffers):
        mappings = (fields.named(rank.slices[number], Opaque, rank.file, "param_slice_mappings") for rank in ranks)
        names = list(dict.fromkeys(model.key(name) for mapping in mappings for name in mapping))
        if reordered:  # the mappings keep the order that the optimizer was given
            names = [names[index] for index in round_robin_order(len(names), buffer.partition_count)]
        if not all(name in model.tensors for name in names):
            return None
        all_shapes.append({name: model.tensors[name].shape for name in names})
        counts = [math.prod(shape) for shape in all_shapes[-1].values()]
        plan = plan_concatenated(counts, [0] * len(counts), buffer.partition_count)
        if not plan.needed[0] <= buffer.pieces[WEIGHT].length <= plan.length:
            return None
    return all_shapes


def without_masters(model: ModelFile, first: OptimizerFile) -> ShardContents:
    problem = f"DeepSpeed {model.version} did not record which parameters of a mixture of experts its partitions hold"
    warning = f"The weights come from the model's own copy, and not from the masters: {problem}."
    return ShardContents(
        first.stage or 0, first.world_size, optimizer_problem=problem, default_kind="unknown", warnings=[warning]
    )


def flat_shapes(model: ModelFile, ranks: Sequence[OptimizerFile]) -> list[fields.Shapes]:
    """One-dimensional shapes for a pipeline. `give_shapes` replaces them once the layer files are read."""
    counts: list[dict[str, int]] = [{} for _ in ranks[0].buffers]
    for rank in ranks:
        mappings = fields.list_of(rank.slices, dict, rank.file, "param_slice_mappings")
        for group, mapping in zip(counts, mappings, strict=False):
            filled = 0
            for name, address in fields.named(mapping, Opaque, rank.file, "param_slice_mappings").items():
                count = fields.lookup(address.state, "numel")
                if not is_count(count) or fields.lookup(address.state, "start") != filled:
                    raise fields.malformed(rank.file, f"the place of {name}")
                filled += count
                group[model.key(name)] = group.get(model.key(name), 0) + count
    return [{name: (count,) for name, count in group.items()} for group in counts]


def give_shapes(model: ModelFile, contents: ShardContents) -> None:
    shaped = []
    for parameter in contents.parameters:
        copy = model.tensors.get(parameter.name)
        if copy is None or math.prod(copy.shape) != parameter.weight.numel:
            contents.missing[parameter.name] = "no layer's file records its shape"
            continue
        tensors = {state: replace(tensor, shape=copy.shape) for state, tensor in parameter.tensors.items()}
        replicas = {s: tuple(replace(t, shape=copy.shape) for t in held) for s, held in parameter.replicas.items()}
        shaped.append(replace(parameter, weight=tensors.pop(WEIGHT), states=tensors, replicas=replicas))
    contents.parameters = shaped
