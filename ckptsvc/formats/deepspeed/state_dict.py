"""Resolving each name of the state dict to its values, to a tied parameter, or to the reason why it is missing."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import compress

from ...catalog import DType, Parameter
from ...catalog.wrappers import FROZEN_WEIGHTS_EXCLUDED, absent_bases
from ...wording import option, some
from ..errors import UNREADABLE_TENSOR
from ..torchfile import StoredTensor
from ..torchfile.values import is_unreadable_tensor
from .contents import ShardContents
from .files.model_file import ModelFile

_PLACEHOLDER_SHAPE = (0,)
_EXCLUDED = "the trainer left the frozen weights out"


@dataclass
class StateDict:
    parameters: dict[str, Parameter] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def resolve_names(model: ModelFile, contents: ShardContents) -> StateDict:
    stage, missing = contents.stage, contents.missing
    stored = {parameter.name: parameter for parameter in contents.parameters}
    result = StateDict(missing=dict(missing))
    ties = _ties(model, stored, stage)
    not_tensors = []
    unlisted = [name for name, p in stored.items() if p.kind == "trainable" and name not in model.module]
    for name, value in model.module.items():
        if name in stored or name in ties or name in missing:
            continue
        if is_unreadable_tensor(value):
            result.missing[name] = UNREADABLE_TENSOR
        elif type(value) is not StoredTensor:
            not_tensors.append(name)
        elif name in model.buffer_names:
            stored[name] = Parameter(name, "buffer", model.tensor(value))
        elif stage == 3 and value.shape == _PLACEHOLDER_SHAPE and not name.endswith("_extra_state"):
            result.missing[name] = _why_absent(model, bool(unlisted))
        else:
            kind = "buffer" if name.endswith("_extra_state") else contents.default_kind
            stored[name] = Parameter(name, kind, model.tensor(value))
    if stage == 2:
        _add_unlisted_frozen(model, stored)
    if stage < 3:
        _add_working_copies(model, stored)
    elif model.precision != "fp32":
        _mark_fp32_parameters(model, stored)

    for name in dict.fromkeys([*model.module, *stored, *ties]):
        if (parameter := stored.get(ties.get(name, name))) is not None:
            result.parameters[name] = parameter
        elif name in ties:
            result.missing[name] = result.missing.setdefault(ties[name], _why_absent(model, bool(unlisted)))
    if not_tensors:
        result.warnings.append(f"Left out, because they are not tensors: {some(not_tensors)}.")
    if unlisted:
        result.warnings.append(
            f"The optimizer names parameters that the model's state dict does not: {some(unlisted, 4)}. They keep the "
            f"optimizer's names. If the model renames them when it saves, use {option('rename')}."
        )
    _note_excluded_frozen(model, result, stage)
    return result


def _ties(model: ModelFile, placed: dict[str, Parameter], stage: int) -> dict[str, str]:
    """Maps each alias of a tied parameter to the name that it is stored under."""
    tensors = model.tensors
    ties: dict[str, str] = {}
    for alias, name in model.recorded_ties.items():
        if alias in placed and name in placed:
            continue
        if stage < 3 and not _may_be_tied(tensors.get(alias), tensors.get(name)):
            continue
        # A name that was left out with the frozen weights still has its values under its alias.
        if alias in placed or (stage < 3 and name not in tensors and name not in placed):
            alias, name = name, alias
        ties[alias] = name

    # DeepSpeed misses a module that one parent holds twice, and before 0.9.2 it records no ties at all.
    keys = [tensor.storage.key for tensor in tensors.values()]
    shared = {key for key, uses in Counter(keys).items() if uses > 1}
    sharing = dict.fromkeys(compress(tensors, map(shared.__contains__, keys)))
    owners: dict[StoredTensor, list[str]] = {}
    for name in dict.fromkeys([*filter(sharing.__contains__, placed), *sharing]):
        if name not in ties and _identifies(model, tensors[name], stage):
            owners.setdefault(tensors[name], []).append(name)
    for first, *rest in owners.values():
        unowned_placeholder = 0 in tensors[first].shape and first not in placed
        if not unowned_placeholder and not any(name in placed for name in rest):
            ties.update(dict.fromkeys(rest, first))
    return {alias: ties.get(name, name) for alias, name in ties.items() if ties.get(name, name) != alias}


def _may_be_tied(alias: StoredTensor | None, original: StoredTensor | None) -> bool:
    """Stages 1 and 2 record ties by data pointer, which all empty tensors share, as does a transposed view."""
    if alias is None or 0 in alias.shape:
        return False
    return original is None or (alias.shape, alias.strides, alias.dtype) == (
        original.shape,
        original.strides,
        original.dtype,
    )


def _identifies(model: ModelFile, tensor: StoredTensor, stage: int) -> bool:
    """Whether two names with this same view must be one tensor. A stage 3 placeholder has a storage of its own."""
    return 0 not in tensor.shape or (stage == 3 and "shared_params" in model.tree)


def _add_unlisted_frozen(model: ModelFile, stored: dict[str, Parameter]) -> None:
    """A model's own `state_dict` may leave frozen weights out, which DeepSpeed saves all the same."""
    for name, fragment in model.frozen_fragments.items():
        if name not in model.module and name not in stored:
            stored[name] = Parameter(name, "frozen", model.tensor(fragment))


def _add_working_copies(model: ModelFile, stored: dict[str, Parameter]) -> None:
    for name, parameter in stored.items():
        copy = model.tensors.get(name)
        if parameter.kind != "trainable" or copy is None or copy.shape != parameter.weight.shape:
            continue
        if (tensor := model.tensor(copy)) != parameter.weight:
            stored[name] = replace(parameter, working_copy=tensor)


def _mark_fp32_parameters(model: ModelFile, stored: dict[str, Parameter]) -> None:
    """Stage 3 can keep some parameters of a 16-bit model in fp32. Their placeholders have that dtype."""
    fp32 = DType.F32  # looking up a member of an Enum is slow
    for name, placeholder in model.tensors.items():
        if placeholder.dtype is fp32 and name in stored and stored[name].kind == "trainable":
            stored[name] = replace(stored[name], trained_in_fp32=True)


def _why_absent(model: ModelFile, has_unlisted: bool) -> str:
    if "frozen_param_shapes" not in model.tree:
        return f"DeepSpeed {model.version} saves no frozen or tied weights in stage 3"
    if model.tree["frozen_param_shapes"] is None or model.file.rank is None:
        return _EXCLUDED
    if has_unlisted:
        return "the state dict may have renamed it, and stage 3 does not record which of the optimizer's names it has"
    return "stage 3 saves only frozen parameters and those of the optimizer, and it is neither"


def _note_excluded_frozen(model: ModelFile, result: StateDict, stage: int) -> None:
    """`exclude_frozen_parameters` drops the names too, so only an adapter's names can show what is missing."""
    flagged = stage >= 2 and model.tree.get("frozen_param_shapes", {}) is None
    if stage >= 2 and not flagged:
        return
    absent = list(absent_bases(result.parameters))
    result.missing.update(dict.fromkeys(absent, _EXCLUDED))
    if flagged or absent:
        result.warnings.append(FROZEN_WEIGHTS_EXCLUDED)
