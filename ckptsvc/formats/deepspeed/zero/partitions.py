"""Where each trainable parameter lies in the ranks' flat buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, repeat
from typing import TYPE_CHECKING, NamedTuple

from ....catalog import (
    WEIGHT,
    Concatenated,
    EvenSplit,
    Layout,
    Parameter,
    Partitions,
    SingleFile,
    Tensor,
    partition_numel,
)
from ....storage import damaged
from ....wording import some
from ...errors import unsupported
from ...torchfile import fields
from ..contents import ShardContents
from ..files.consistency import mismatch
from ..files.model_file import ModelFile
from ..files.optimizer_file import OptimizerFile, Piece

if TYPE_CHECKING:
    from .experts import Experts

MOMENTUM = "momentum_buffer"


class BufferPlan(NamedTuple):
    """One flat buffer: how long each rank's partition is, and where each parameter begins."""

    length: int
    positions: list[int]
    needed: list[int]  # by rank; the rest of a partition is padding, which some releases trim
    piece_lengths: list[int] | None = None  # only in stage 3, which partitions each parameter separately

    def layouts(self, partitions: Partitions) -> list[Layout]:
        if self.piece_lengths is None:
            return [Concatenated(partitions, self.length, position) for position in self.positions]
        return list(map(partial(EvenSplit, partitions), self.piece_lengths, self.positions))


def plan_concatenated(counts: Sequence[int], gaps: Sequence[int], world_size: int) -> BufferPlan:
    """Stages 1 and 2 join a group's parameters, pad the whole to a multiple of twice the world size, and cut it."""
    positions = [0, *accumulate(count + gap for count, gap in zip(counts, gaps, strict=True))]
    total = positions.pop()
    length = 2 * partition_numel(total, 2 * world_size)
    end = total - (gaps[-1] if gaps else 0)
    return BufferPlan(length, positions, [min(max(end - rank * length, 0), length) for rank in range(world_size)])


def plan_even_split(counts: Sequence[int], world_size: int) -> BufferPlan:
    lengths = [partition_numel(count, world_size) for count in counts]
    positions = [0, *accumulate(lengths)]
    length = positions.pop()
    return BufferPlan(length, positions, [length] * world_size, lengths)


def round_robin_order(count: int, world_size: int) -> list[int]:
    """With `round_robin_gradients`, a group's parameters are stored in this order of their indices."""
    return sorted(range(count), key=lambda index: index % world_size)


def place_parameters(
    model: ModelFile, ranks: Sequence[OptimizerFile], experts: Experts | None, folder: str
) -> ShardContents:
    all_shapes = model.partitioned_shapes or []
    first = ranks[0]
    if len(first.buffers) != len(all_shapes):
        raise mismatch(
            first.file, model.file, f"it has {len(first.buffers)} parameter groups against {len(all_shapes)}"
        )
    parameters = []
    not_elementwise: set[str] = set()
    for number, buffer in enumerate(first.buffers):
        if experts and (buffer.partition_count != len(ranks) and all_shapes[number]):
            ep_ranks = experts.ranks_by_ep_rank(ranks, buffer.partition_count)
            parameters += experts.gather(
                [_place_buffer(model, ep_rank, number, not_elementwise) for ep_rank in ep_ranks]
            )
        elif buffer.partition_count == len(ranks) or not all_shapes[number]:
            parameters += _place_buffer(model, ranks, number, not_elementwise)
        else:
            raise unsupported(folder, "groups that are partitioned over different ranks, and no experts")
    if len({parameter.name for parameter in parameters}) != len(parameters):
        raise fields.malformed(model.file, "param_shapes")
    orders = _given_orders(model, first, parameters)
    groups = [replace(group, order=tuple(order)) for group, order in zip(first.groups, orders, strict=True)]
    contents = ShardContents(_stage(model, first), first.world_size, parameters, groups=groups)
    contents.warnings = _partial_groups(first)
    if not_elementwise:
        states = some(sorted(not_elementwise))
        contents.optimizer_problem = f"{states} cannot be split into one value for each element of a parameter"
    return contents


def _stage(model: ModelFile, first: OptimizerFile) -> int:
    """The ZeRO stage. BF16_Optimizer records none, and before release 0.7 stage 1 is recorded as 2."""
    if first.stage is None:
        return min(model.configured_stage or 0, 1)
    return 1 if (first.stage, model.configured_stage) == (2, 1) else first.stage


def _place_buffer(
    model: ModelFile, ranks: Sequence[OptimizerFile], number: int, not_elementwise: set[str]
) -> list[Parameter]:
    shapes = (model.partitioned_shapes or [])[number]
    counts = [math.prod(shape) for shape in shapes.values()]
    plan = _plan(model, ranks, number, counts)
    buffer = ranks[0].buffers[number]
    not_elementwise.update(buffer.unreadable)
    layouts: dict[str, list[Layout]] = {}
    for state in buffer.pieces:
        pieces = [rank.buffers[number].pieces[state] for rank in ranks]
        if state == MOMENTUM and _keeps_whole_matrices(ranks[0]) and (whole := _whole(pieces, plan, counts)):
            layouts[state] = whole
        elif partitions := _join(model, pieces, number, state, plan):
            layouts[state] = plan.layouts(partitions)
        else:
            not_elementwise.add(state)
    by_state = [map(Tensor, shapes.values(), repeat(buffer.pieces[state].dtype), layouts[state]) for state in layouts]
    parameters = []
    for name, found in zip(shapes, zip(*by_state, strict=True), strict=True):
        tensors = dict(zip(layouts, found))  # noqa: B905 (the keyword would double its time)
        parameters.append(Parameter(name, "trainable", tensors.pop(WEIGHT), tensors, buffer.scalars, buffer.group))
    return parameters


def _keeps_whole_matrices(rank: OptimizerFile) -> bool:
    return rank.stage in (1, 2) and any(group.hyperparameters.get("use_muon") for group in rank.groups)


def _whole(pieces: Sequence[Piece], plan: BufferPlan, counts: Sequence[int]) -> list[Layout] | None:
    """Muon needs complete matrices, so a rank stores the full momentum of each one that overlaps its partition.

    None if the lengths show that the momentum is partitioned like other states, as it is under CPU offload.
    """
    filled = [0] * len(pieces)
    layouts: list[Layout] = []
    for position, count in zip(plan.positions, counts, strict=True):
        first = min(position // max(plan.length, 1), len(pieces) - 1)
        piece = pieces[first]
        layouts.append(SingleFile(piece.file, piece.offset + filled[first] * piece.dtype.size))
        for rank in range(first, (position + count - 1) // plan.length + 1) if count else ():
            filled[rank] += count
    return layouts if filled == [piece.length for piece in pieces] else None


def _given_orders(model: ModelFile, first: OptimizerFile, parameters: list[Parameter]) -> list[list[str]]:
    """Each group's names, as the optimizer was given them."""
    orders: list[list[str]] = [[] for _ in first.groups]
    for parameter in parameters:
        assert parameter.group is not None
        orders[parameter.group].append(parameter.name)
    if first.stage in (1, 2) and fields.lookup(model.config, "zero_optimization", "round_robin_gradients"):
        places = {name: place for place, name in enumerate(model.module)}
        for names in orders:
            # Older releases ignore the setting in stage 1.
            if names != sorted(filter(places.__contains__, names), key=places.__getitem__):
                indices = round_robin_order(len(names), first.world_size)
                names[:] = [name for _, name in sorted(zip(indices, names, strict=True))]
    return orders


def _partial_groups(rank: OptimizerFile) -> list[str]:
    with_state = {buffer.group for buffer in rank.buffers if len(buffer.pieces) > 1}
    without = {buffer.group for buffer in rank.buffers if len(buffer.pieces) == 1}
    return [
        f"Only some parameters of group {group} have optimizer state. DeepSpeed does not save the part that an "
        "offload `ratio` below 1 keeps on the GPU."
        for group in sorted(with_state & without)
    ]


def _plan(model: ModelFile, ranks: Sequence[OptimizerFile], number: int, counts: list[int]) -> BufferPlan:
    first = ranks[0]
    if first.stage == 3:
        return plan_even_split(counts, len(ranks))
    gaps = [0] * len(counts) if first.gaps is None else first.gaps[number] if number < len(first.gaps) else []
    if len(gaps) != len(counts):
        raise mismatch(first.file, model.file, f"its group {number} has {len(gaps)} parameters against {len(counts)}")
    return plan_concatenated(counts, gaps, len(ranks))


def _join(model: ModelFile, pieces: Sequence[Piece], number: int, state: str, plan: BufferPlan) -> Partitions | None:
    """None for a state whose length is not that of the partitions, such as a quantizer's lookup table."""
    for piece in pieces:
        if piece.padded and piece.length < plan.length:
            size = plan.length * piece.dtype.size
            raise damaged(piece.file, f"is cut short: it has {piece.file.size:,} bytes of {size:,}", "file_cut")
    lengths = [plan.length if piece.padded else piece.length for piece in pieces]
    wrong = [at for at, length in enumerate(lengths) if not plan.needed[at] <= length <= plan.length]
    if not wrong:
        sizes = [length * piece.dtype.size for length, piece in zip(lengths, pieces, strict=True)]
        return Partitions([piece.file for piece in pieces], [piece.offset for piece in pieces], sizes)
    if state != WEIGHT:
        return None
    evidence = f"its partition {number} has {lengths[wrong[0]]:,} elements where the model needs {plan.length:,}"
    raise mismatch(pieces[wrong[0]].file, model.file, evidence)
