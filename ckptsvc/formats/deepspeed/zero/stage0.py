"""Stage 0: the optimizer is inside the model file, unpartitioned and without parameter names."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ....catalog import Group, Parameter, row_major_strides
from ....reading import TensorReader
from ....wording import counted, some
from ...torchfile import StoredTensor, TorchFile, fields
from ...torchfile.optimizer_state import ParamState, read_state_dict
from ..contents import ShardContents, merge_groups
from ..files.model_file import ModelFile
from ..files.names import absent
from ..files.step_files import StepFiles
from .model_part import ModelPart
from .stage0_matching import StateMatcher, state_digest

_IN_NO_LAYER = "the optimizer has updated it, yet no layer_*-model_states.pt holds it, so one of those may be lost"
_EXPERT_GROUP = re.compile(r"ep_size_([0-9]{1,5})")


@dataclass
class _Optimizer:
    """One optimizer, or those of all pipeline stages together. Its tensors are linked into the model file."""

    groups: list[Group] = field(default_factory=list)
    param_states: list[ParamState] = field(default_factory=list)
    masters: list[StoredTensor] = field(default_factory=list)  # one for each state, or none in fp32 training
    flat: bool = False  # whether each master is a whole group, flattened
    digests: list[object] = field(default_factory=list)  # of each state of a pipeline, to recognise tied weights

    def add(self, model: ModelFile, holder: TorchFile, wrapper: Any, state_dict: Any, reader: TensorReader) -> None:
        groups, param_states = read_state_dict(holder, state_dict, "optimizer")
        masters, self.flat = _masters(holder, wrapper, len(param_states))
        numbers = merge_groups(self.groups, groups)
        earlier = set(self.digests) - {None}
        for at, saved in enumerate(param_states):
            tensors = {name: model.link(holder, tensor) for name, tensor in saved.tensors.items()}
            param_state = replace(saved, group=numbers[saved.group], tensors=tensors)
            digest = state_digest(model, param_state, reader) if model.tree["module"] is None else None
            if digest not in earlier:
                self.param_states.append(param_state)
                self.digests.append(digest)
                self.masters += [model.link(holder, master) for master in masters[at : at + 1]]

    def lacking_shapes(self, weights: Collection[StoredTensor]) -> list[tuple[int, ...]]:
        """Shapes for which the optimizer has more used states than the model has weights. A layer file may be lost."""
        used = (
            param_state
            for param_state, digest in zip(self.param_states, self.digests, strict=True)
            if digest and not self.flat
        )
        shapes = ({state.shape for state in param_state.tensors.values()} for param_state in used)
        return list(Counter(shape for shape, *others in shapes if not others) - Counter(w.shape for w in weights))


def read_unpartitioned_experts(files: StepFiles, part: ModelPart) -> ShardContents:
    """Each expert-parallel rank saves an optimizer with its own experts and all the other parameters."""
    holders = part.open_expert_optimizers()
    degree = max(holders) + 1
    experts, model = part.experts, part.model
    assert experts is not None
    all_contents = [
        read_unpartitioned(model, [holder], files.tensors, experts.held_by_others(ep_rank, degree))
        for ep_rank, holder in holders.items()
    ]
    if any(contents.optimizer_problem or contents.warnings for contents in all_contents):
        # A layer may have a smaller expert-parallel size, and then a rank has other experts than was assumed.
        all_contents = [read_unpartitioned(model, [holder], files.tensors) for holder in holders.values()]
    first, *others = all_contents
    if part.names.expert_optimizers:
        named = (_EXPERT_GROUP.fullmatch(str(group.hyperparameters.get("name"))) for group in first.groups)
        ep_ranks = range(max([degree, *(int(match[1]) for match in named if match)]))
        if lacking := [
            f"expp_rank_{ep_rank}_{part.names.infix}_optim_states.pt" for ep_rank in ep_ranks if ep_rank not in holders
        ]:
            raise absent(part.names.folder, lacking)
    for other in others:
        known = {parameter.name for parameter in first.parameters}
        first.parameters += [parameter for parameter in other.parameters if parameter.name not in known]
        if other.optimizer_problem:
            first.optimizer_problem, first.default_kind = other.optimizer_problem, "unknown"
        first.warnings += other.warnings
    return first


def read_unpartitioned(
    model: ModelFile, holders: Sequence[TorchFile], reader: TensorReader, elsewhere: Collection[str] = ()
) -> ShardContents:
    """`holders` are the files that hold an optimizer. It has no state for the weights named in `elsewhere`."""
    result = ShardContents(0, model.world_size, default_kind="unknown")
    optimizer = _Optimizer()
    for holder in holders:
        if (wrapper := fields.lookup(holder.root, "optimizer")) is None:
            return result
        state_dict = fields.lookup(wrapper, "optimizer_state_dict") or wrapper
        if fields.lookup(state_dict, "param_groups") is None:
            result.optimizer_problem = "the model file does not hold it as a torch optimizer's state dict"
            return result
        optimizer.add(model, holder, wrapper, state_dict, reader)
    groups, param_states, masters, flat = optimizer.groups, optimizer.param_states, optimizer.masters, optimizer.flat
    weights = {weight: name for weight, name in _distinct_weights(model).items() if name not in elsewhere}
    candidates = _whole_storages(weights) if flat else list(weights)
    signatures = StateMatcher(model, candidates, param_states, masters, reader)
    # In a pipeline, an unmatched master is a later stage's copy of a tied module. It must not match a frozen weight.
    matches = signatures.match(len(groups), with_unmatched=len(holders) == 1)
    for shape in optimizer.lacking_shapes(weights):
        result.missing[f"a weight of shape {list(shape)}"] = _IN_NO_LAYER
        result.warnings.append(f"A weight of shape {list(shape)} is absent: {_IN_NO_LAYER}.")
    if unlike := [
        weights.get(candidates[i], "a group") for n in signatures.unmatched_masters if (i := matches[n]) is not None
    ]:
        result.warnings.append(
            f"The masters that order and shape give to {some(unlike, 4)} differ from the model's weights. Either the "
            "script changed those after its last step, or its optimizer has tensors that are not the model's. The "
            "masters are used."
        )

    if None not in matches:
        result.default_kind = "frozen"
    unreadable = {name for param_state in param_states for name in param_state.unreadable}
    ambiguous = 0
    for number, (param_state, index) in enumerate(zip(param_states, matches, strict=True)):
        master = masters[number] if masters else None
        if index is None:
            ambiguous += bool(param_state.tensors or (master and 0 not in master.shape))
        elif flat and master:
            unreadable.update(name for name, state in param_state.tensors.items() if state.shape != master.shape)
            views = sorted(
                (view for view in weights if view.storage == candidates[index].storage), key=lambda v: v.offset
            )
            result.parameters += [_cut_out(model, weights[view], view, master, param_state) for view in views]
        else:
            weight = candidates[index]
            result.parameters.append(
                _parameter(model, weights[weight], master or weight, param_state.tensors, param_state)
            )
    orders = [tuple(p.name for p in result.parameters if p.group == number) for number in range(len(groups))]
    result.groups = [replace(group, order=order) for group, order in zip(groups, orders, strict=True)]
    if ambiguous:
        _explain_ambiguity(result, ambiguous, bool(masters))
    elif unreadable:
        result.optimizer_problem = f"{some(sorted(unreadable))} cannot be read as one tensor for each parameter"
    return result


def _explain_ambiguity(result: ShardContents, ambiguous: int, has_masters: bool) -> None:
    result.optimizer_problem = (
        f"stage 0 saves no names with it, and order, shapes and values leave {counted(ambiguous, 'tensor')} in doubt"
    )
    if has_masters:
        result.warnings.append(
            f"Stage 0 saves no names with its fp32 masters, and {ambiguous:,} of them could not be told apart. "
            "Those weights come from the model's 16-bit copy."
        )


def _masters(holder: TorchFile, wrapper: Any, count: int) -> tuple[list[StoredTensor], bool]:
    """The master weights, of which fp32 training has none, and whether each is a flattened group."""
    file = holder.file
    if (flat := fields.lookup(wrapper, "fp32_groups_flat")) is not None:
        masters = fields.list_of(flat, StoredTensor, file, "fp32_groups_flat")
    elif (nested := fields.lookup(wrapper, "fp32_groups")) is not None:
        groups = fields.list_of(nested, list, file, "fp32_groups")
        masters = [master for group in groups for master in fields.list_of(group, StoredTensor, file, "fp32_groups")]
    else:
        return [], False
    if len(masters) != count or not all(master.dtype.is_float for master in masters):
        raise fields.malformed(file, "the optimizer's list of masters")
    return masters, flat is not None


def _distinct_weights(model: ModelFile) -> dict[StoredTensor, str]:
    """What `model.parameters()` yields, each under its first name."""
    buffers = {tensor for name, tensor in model.tensors.items() if name in model.buffer_names}
    weights: dict[StoredTensor, str] = {}
    for name, tensor in model.tensors.items():
        if tensor not in buffers and not name.endswith("_extra_state"):
            weights.setdefault(tensor, name)
    return weights


def _whole_storages(weights: dict[StoredTensor, str]) -> list[StoredTensor]:
    """The fused wrapper makes each group's weights views of one storage, laid out like its flat master."""
    storages = dict.fromkeys((weight.storage, weight.dtype) for weight in weights)
    return [StoredTensor(storage, dtype, 0, (storage.size // dtype.size,), (1,)) for storage, dtype in storages]


def _cut_out(
    model: ModelFile, name: str, view: StoredTensor, master: StoredTensor, param_state: ParamState
) -> Parameter:
    def cut(flat: StoredTensor) -> StoredTensor:
        return flat._replace(offset=flat.offset + view.offset, shape=view.shape, strides=view.strides)

    if master.strides != row_major_strides(master.shape) and math.prod(master.shape) > 1:
        raise fields.malformed(model.file, "fp32_groups_flat")
    states = {key: cut(state) for key, state in param_state.tensors.items() if state.shape == master.shape}
    return _parameter(model, name, cut(master), states, param_state)


def _parameter(
    model: ModelFile, name: str, weight: StoredTensor, states: dict[str, StoredTensor], param_state: ParamState
) -> Parameter:
    tensors = {key: model.tensor(state) for key, state in states.items()}
    return Parameter(name, "trainable", model.tensor(weight), tensors, param_state.scalars, param_state.group)
