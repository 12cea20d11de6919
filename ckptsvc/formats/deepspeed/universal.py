"""What ds_to_universal writes: a folder for each parameter, beside copies of the model files."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

from ...catalog import WEIGHT, Group, Json, Parameter, Tensor
from ...errors import DamagedCheckpoint, Unsupported
from ...reading import TensorReader
from ...wording import some
from ..errors import unsupported
from ..torchfile import StoredTensor, TorchFile, fields
from ..torchfile.optimizer_state import ParamState, read_group, read_param_states, read_state_dict
from .contents import ShardContents
from .files import consistency
from .files.model_file import ModelFile
from .files.names import absent
from .files.step_files import StepFiles
from .parallel.join_rules import RecordedRules
from .zero.experts import FUSED_ENDINGS, tie_routers

_SAMPLE_LENGTH = 512
_MASTER, _STEP, _COMMON = "fp32.pt", "step.pt", "optimizer_state.pt"


def read_universal(files: StepFiles, folder: str, models: Sequence[ModelFile], tensor_parallel: bool) -> ShardContents:
    """Read the trainable parameters, which are not partitioned here. `models` has one for each pipeline stage."""
    model = models[0]
    if any("deepspeed_moe." in name for name in model.module):
        raise unsupported(folder, "DeepSpeed's MoE layers in the universal form, which mixes their experts up")
    if tensor_parallel and not RecordedRules(models).exist:
        raise _untrusted(folder, "it had no rules for the tensor-parallel pieces, so it stacked them all by rows")
    tie_routers(model)
    common = files.open(os.path.join(folder, _COMMON))
    groups, param_states = _read_common(common)
    stage = 3 if model.file.rank is not None else 2 if model.configured_stage is None else model.configured_stage
    contents = ShardContents(stage, model.world_size, groups=groups)
    shapes: dict[str, tuple[int, ...] | None] = {}
    state_of: dict[str, ParamState] = {}
    for stage_model in models:
        buffers = stage_model.partitioned_shapes or []
        for number, buffer in enumerate(buffers):
            shapes |= dict.fromkeys(buffer) if tensor_parallel else buffer
            state_of |= dict.fromkeys(buffer, param_states[number]) if len(buffers) == len(param_states) else {}
    if not shapes:
        shapes = dict.fromkeys(name for name in files.store.listing(folder).folders if name not in model.buffer_names)
        state_of = dict.fromkeys(shapes, param_states[0]) if len(groups) == 1 and param_states else {}
    for name, shape in shapes.items():
        contents.parameters.append(_read_parameter(files, folder, name, shape, state_of.get(name)))
    if tensor_parallel and (stacked := _stacked_copies(contents.parameters, models, files.tensors)):
        raise _untrusted(folder, f"it stacked the tensor-parallel ranks' equal copies of {some(stacked, 4)}")
    orders = [tuple(p.name for p in contents.parameters if p.group == number) for number in range(len(groups))]
    contents.groups = [Group(group.hyperparameters, order) for group, order in zip(groups, orders, strict=True)]
    model.add_entries({name: None for name in shapes if name not in model.module and name.endswith(FUSED_ENDINGS)})
    _check_optimizer(contents, folder)
    return contents


def require_unscrambled(parameters: Sequence[Parameter], model: ModelFile, files: StepFiles, folder: str) -> None:
    mismatched, _ = consistency.find_mismatched_ranks(parameters, files.opener.reader)
    reordered = fields.lookup(model.config, "zero_optimization", "round_robin_gradients") and model.file.rank is None
    if reordered and (mismatched or not any(parameter.working_copy for parameter in parameters)):
        raise _untrusted(folder, "it scrambles the values of a run with round_robin_gradients")
    if mismatched:
        raise consistency.mismatch(mismatched[0], model.file, "its master weights are not the model's weights")


def _stacked_copies(parameters: Sequence[Parameter], models: Sequence[ModelFile], reader: TensorReader) -> list[str]:
    """Replicated parameters that ds_to_universal concatenated, because they were not listed as replicated."""
    buffers = (buffer for model in models for buffer in model.partitioned_shapes or ())
    piece_lengths = {name: math.prod(shape) for buffer in buffers for name, shape in buffer.items()}
    stacked = []
    for parameter in parameters:
        weight, length = parameter.weight, piece_lengths.get(parameter.name, 0)
        if 0 < 2 * length <= weight.numel:
            count = min(length, _SAMPLE_LENGTH)
            first, second = (reader.read(weight, at, at + count, weight.dtype) for at in (0, length))
            values = {bytes(first[at : at + weight.dtype.size]) for at in range(0, len(first), weight.dtype.size)}
            if first == second and len(values) > 1:  # the pieces of a constant tensor are equal too
                stacked.append(parameter.name)
    return stacked


def _untrusted(folder: str, problem: str) -> Unsupported:
    return Unsupported(f"{folder} cannot be trusted, as ds_to_universal wrote it and {problem}. Use the original step.")


def _read_common(source: TorchFile) -> tuple[list[Group], list[ParamState]]:
    """The groups, and a state for each flat buffer of the original checkpoint."""
    if (inner := fields.lookup(source.root, "optimizer_state_dict")) is not None:
        return read_state_dict(source, inner, "optimizer_state_dict")
    saved = fields.list_of(fields.lookup(source.root, "param_groups"), dict, source.file, "param_groups")
    return [read_group(source, group) for group in saved], [ParamState(number) for number in range(len(saved))]


def _read_parameter(
    files: StepFiles, folder: str, name: str, shape: tuple[int, ...] | None, param_state: ParamState | None
) -> Parameter:
    own = os.path.join(folder, name)
    inside = not name.startswith("/") and ".." not in name.split("/")
    listed = files.store.listing(own).files if inside and files.store.is_folder(own) else ()
    if _MASTER not in listed:
        if shape is not None and 0 in shape:
            raise unsupported(folder, f"the empty parameter {name} in the universal form")
        raise absent(folder, [os.path.join(name, _MASTER)])
    tensors: dict[str, Tensor] = {}
    scalars: dict[str, Json] = dict(param_state.scalars) if param_state else {}
    for file_name in filter(lambda file_name: file_name.endswith(".pt"), listed):
        source = files.open(os.path.join(own, file_name))
        if file_name == _STEP:
            scalars |= read_param_states(source, [(0, {"step": _content(source)}, None)])[0].scalars
        else:
            tensors[WEIGHT if file_name == _MASTER else file_name.removesuffix(".pt")] = _shaped(source, shape)
        source.record_checksums()
    return Parameter(
        name, "trainable", tensors.pop(WEIGHT), tensors, scalars, param_state.group if param_state else None
    )


def _content(source: TorchFile) -> Any:
    return source.root.get("param") if type(source.root) is dict else source.root


def _shaped(source: TorchFile, shape: tuple[int, ...] | None) -> Tensor:
    """From stage 3 the tensors are flat, and may still have the last rank's padding."""
    tensor = source.tensor(stored := fields.expect(_content(source), StoredTensor, source.file, "param"))
    if shape is None or type(source.root) is dict or tensor.shape == shape:
        return tensor
    if len(stored.shape) != 1 or stored.strides != (1,) or tensor.numel < math.prod(shape):
        raise fields.malformed(source.file, f"a tensor of shape {list(shape)}")
    return Tensor(shape, tensor.dtype, tensor.layout)


def _check_optimizer(contents: ShardContents, folder: str) -> None:
    states: dict[int | None, set[str]] = {}
    for parameter in contents.parameters:
        states.setdefault(parameter.group, set()).update(parameter.states)
    for parameter in contents.parameters:
        if lacking := sorted(states[parameter.group] - parameter.states.keys()):
            raise absent(folder, [os.path.join(parameter.name, f"{state}.pt") for state in lacking])
        if odd := [state for state, tensor in parameter.states.items() if tensor.shape != parameter.weight.shape]:
            raise DamagedCheckpoint(
                f"{os.path.join(folder, parameter.name)} holds {some(odd)} in another shape than the weight. Convert "
                "the original step instead.",
                "shard_mismatch",
            )
    if None in states:
        contents.optimizer_problem = "the universal form does not tell which group each parameter is in"
    for number, group in enumerate(contents.groups):
        if group.hyperparameters.get("amsgrad") and states.get(number) and "max_exp_avg_sq" not in states[number]:
            contents.optimizer_problem = "ds_to_universal dropped AMSGrad's max_exp_avg_sq"
