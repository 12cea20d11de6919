"""One rank's `*_optim_states.pt`: the locations of its flat buffers, and the settings that all ranks share."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .... import limits
from ....catalog import WEIGHT, DType, Group, Json
from ....storage import File
from ...torchfile import Opaque, StoredTensor, TorchFile, fields
from ...torchfile.optimizer_state import ParamState, read_group, read_param_states, read_state_dict
from ...torchfile.values import is_count

_MASTERS = "single_partition_of_fp32_groups"
_STAGE_NAMES = {"disabled": 0, "optimizer_states": 1, "gradients": 2, "weights": 3}


class Piece(NamedTuple):
    dtype: DType
    file: File
    offset: int
    length: int
    padded: bool = False  # a swap file is longer than its partition


@dataclass
class FlatBuffer:
    """One group (stages 1 and 2) or sub-group (stage 3) on one rank."""

    group: int
    pieces: dict[str, Piece]  # the master as WEIGHT, and each flat state
    scalars: dict[str, Json]
    unreadable: list[str]
    partition_count: int  # for experts, fewer than the world size
    swap_id: str | None


@dataclass
class OptimizerFile:
    file: File
    stage: int | None  # None for BF16_Optimizer, which is laid out as stage 1
    world_size: int
    groups: list[Group]
    buffers: list[FlatBuffer]
    gaps: list[list[int]] | None  # the padding after each parameter
    version: Json
    loss_scale: Json
    slices: Any  # param_slice_mappings, unchecked: its positions are wrong under round_robin_gradients

    def ordered_like(self, other: OptimizerFile) -> OptimizerFile:
        """Reorder the groups to match `other`. DeepSpeed builds expert groups from a set, so their order varies by
        rank.
        """
        ours, theirs = ([str(group.hyperparameters.get("name")) for group in file.groups] for file in (self, other))
        if ours == theirs or sorted(ours) != sorted(theirs) or len(self.buffers) != len(ours):
            return self
        by_name = (sorted(range(len(ours)), key=names.__getitem__) for names in (theirs, ours))
        order = [index for _, index in sorted(zip(*by_name, strict=True))]

        def ordered(values: Any) -> Any:
            return [values[index] for index in order] if type(values) is list and len(values) == len(order) else values

        return replace(
            self,
            groups=ordered(self.groups),
            buffers=[replace(self.buffers[index], group=number) for number, index in enumerate(order)],
            gaps=ordered(self.gaps),
            slices=ordered(self.slices),
        )


def read_optimizer_file(source: TorchFile, world_size: int | None = None) -> OptimizerFile:
    file = source.file
    tree = fields.expect(fields.lookup(source.root, "optimizer_state_dict"), dict, file, "optimizer_state_dict")
    if "fp32_flat_groups" in tree:
        stage: int | None = 3
        masters = fields.list_of(tree["fp32_flat_groups"], StoredTensor, file, "fp32_flat_groups")
        groups, param_states = read_state_dict(source, tree.get("optimizer_state_dict"), "optimizer_state_dict")
    else:
        stage = _stage(tree.get("zero_stage"))
        masters = fields.list_of(tree.get(_MASTERS), StoredTensor, file, _MASTERS)
        groups, param_states = _read_base_state(source, tree)
    if len(param_states) != len(masters):
        raise fields.malformed(file, "the optimizer's list of partitions")
    counts = _partition_counts(tree, len(masters), file)
    scaler = tree.get("loss_scaler")
    result = OptimizerFile(
        file=file,
        stage=stage,
        world_size=world_size or max(counts),
        groups=groups,
        buffers=[_flat_buffer(source, *buffer) for buffer in zip(masters, param_states, counts, strict=False)],
        gaps=_gaps(tree.get("param_alignment_paddings"), file),
        version=source.plain(fields.lookup(source.root, "ds_version")),
        loss_scale=source.plain(fields.lookup(scaler.state, "cur_scale")) if type(scaler) is Opaque else None,
        slices=tree.get("param_slice_mappings"),
    )
    source.record_checksums()
    return result


def _read_base_state(source: TorchFile, tree: dict[Any, Any]) -> tuple[list[Group], list[ParamState]]:
    base = tree.get("base_optimizer_state")
    if type(base) is not list:
        return read_state_dict(source, base, "base_optimizer_state")
    # With elastic_checkpoint there is just one state for each group, and usually no hyperparameters.
    saved = fields.list_of(tree.get("param_groups", []), dict, source.file, "param_groups")
    groups = [read_group(source, group) for group in (saved if len(saved) == len(base) else [{}] * len(base))]
    step = tree.get("base_optimizer_state_step")
    return groups, read_param_states(source, [(number, state, step) for number, state in enumerate(base)])


def _flat_buffer(source: TorchFile, master: StoredTensor, param_state: ParamState, partition_count: int) -> FlatBuffer:
    flat = {WEIGHT: master, **{name: tensor for name, tensor in param_state.tensors.items() if len(tensor.shape) == 1}}
    pieces = {name: Piece(t.dtype, source.file, source.flat_offset(t), math.prod(t.shape)) for name, t in flat.items()}
    unreadable = [*param_state.unreadable, *(param_state.tensors.keys() - flat.keys())]
    return FlatBuffer(param_state.group, pieces, param_state.scalars, unreadable, partition_count, master.label)


def _stage(value: Any) -> int | None:
    """An int, or an enum that was pickled by value or by name."""
    if type(value) is Opaque and type(value.arguments) is tuple and value.arguments:
        value = value.arguments[-1]
    return _STAGE_NAMES.get(value) if type(value) is str else fields.count_or_none(value)


def _partition_counts(tree: dict[Any, Any], buffers: int, file: File) -> list[int]:
    """The number of ranks over which each buffer is partitioned. The list is never empty."""
    counts = tree.get("partition_count")
    if type(recorded := tree.get("ds_zero_partition_groups")) is list:
        counts = [fields.lookup(entry, "partition_count") for entry in recorded]
    counts = counts if type(counts) is list else [counts]
    if not counts or not all(is_count(count) and count > 0 for count in counts):
        raise fields.malformed(file, "partition_count")
    if max(counts) > limits.RANKS:
        raise limits.exceeded(file, "ranks", limits.RANKS)
    if len(counts) != buffers and len(set(counts)) > 1:
        raise fields.malformed(file, "partition_count")
    return counts if len(counts) == buffers else counts[:1] * max(buffers, 1)


def _gaps(value: Any, file: File) -> list[list[int]] | None:
    if value is None:
        return None
    gaps = fields.list_of(value, list, file, "param_alignment_paddings")
    if not all(is_count(gap) for group in gaps for gap in group):
        raise fields.malformed(file, "param_alignment_paddings")
    return gaps
