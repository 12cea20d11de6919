"""Pipeline parallelism. Each stage has its own optimizer. Each layer has a file, whose names lack the layer number."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....catalog import DType, Parameter, Tensor
from ....reading import TensorReader
from ....reading.samples import samples_equal
from ....wording import some
from ...torchfile import StoredTensor, TorchFile, fields
from ...torchfile.archive import decode_numbers
from ..contents import ShardContents, merge_groups, with_replicas
from ..files.consistency import mismatch
from ..files.model_file import ModelFile
from ..files.names import absent
from ..files.step_files import StepFiles

_TIED = "tied_modules."
_TRAINING_DTYPES = {DType.F32, DType.BF16, DType.F16}
_NUMBER = re.compile("[0-9]{1,9}")


def join_stages(
    models: Sequence[ModelFile], all_contents: Sequence[ShardContents], reader: TensorReader
) -> ShardContents:
    """A tied module is on every stage that uses it, and the first stage's copy is taken."""
    joined = replace(all_contents[0], parameters=[], groups=[], missing={}, warnings=[], drifted={})
    found: dict[str, Parameter] = {}
    for model, stage in zip(models, all_contents, strict=True):
        numbers = merge_groups(joined.groups, stage.groups)
        joined.missing |= stage.missing
        joined.warnings += stage.warnings
        joined.optimizer_problem = joined.optimizer_problem or stage.optimizer_problem
        for parameter in stage.parameters:
            name = parameter.name
            if name not in found:
                found[name] = replace(parameter, group=None if parameter.group is None else numbers[parameter.group])
            elif not name.startswith(_TIED):
                raise mismatch(model.file, models[0].file, f"two stages of the pipeline hold {name}")
            elif samples_equal([found[name].weight, parameter.weight], reader):
                found[name] = with_replicas(found[name], [parameter])
            else:
                joined.drifted.setdefault(name, []).append(parameter.weight)
                # Drift does not cause NaN, so `verify` must check this copy.
                if not _begins_finite(parameter.weight, reader):
                    found[name] = with_replicas(found[name], [parameter])
    joined.parameters = list(found.values())
    if joined.drifted:
        joined.warnings.append(
            f"The stages' copies of {some(joined.drifted, 4)} differ, as DeepSpeed keeps only the "
            "tied_weight_attr of a tied module in step. The first stage's are used."
        )
    return joined


def _begins_finite(tensor: Tensor, reader: TensorReader) -> bool:
    sample = reader.read(tensor, 0, min(tensor.numel, 64), tensor.dtype)
    return all(map(math.isfinite, decode_numbers(bytes(sample), tensor.dtype)))


def add_layers(
    files: StepFiles, models: Sequence[ModelFile], paths: Mapping[int, str], contents: ShardContents | None, folder: str
) -> None:
    """Give the first stage's model the whole state dict, under the names of `PipelineModule.state_dict()`."""
    model = models[0]
    for later in models[1:]:
        model.buffer_names.update(later.buffer_names)
        model.add_entries(
            {name: model.link(*later.origin(v)) for name, v in later.module.items() if name not in model.module}
        )
    if all(stage.tree["module"] is not None for stage in models):  # a stage with experts saves no layer files
        return
    placed = {parameter.name: parameter for parameter in contents.parameters} if contents else {}
    known = (name for name in (*placed, *model.buffer_names) if name not in model.module)
    numbered = {int(head) for name in known if _NUMBER.fullmatch(head := name.partition(".")[0])}
    if lacking := sorted(numbered - paths.keys()):
        raise absent(folder, [f"layer_{number:02d}-*model_states.pt" for number in lacking])
    if not paths and not placed:
        raise absent(folder, ["layer_*-model_states.pt"])
    tied = _TiedModules(model, contents, files.tensors)
    equal_files: dict[object, TorchFile] = {}
    entries: dict[str, Any] = {}
    for number, path in sorted(paths.items()):
        source = files.open(path)
        if contents is None:  # without ZeRO, only equal files show that two layers are one module
            source = equal_files.setdefault(_fingerprint(source), source)
        layer = fields.expect(source.root, dict, source.file, "the layer's state dict")
        prefix = str(number) if number in numbered else tied.held_by(source) or str(number)
        for own, value in layer.items():
            entries.setdefault(f"{prefix}.{own}", model.link(source, value))
    entries = dict.fromkeys(name for name in placed if name.startswith(_TIED)) | entries
    model.add_entries({name: value for name, value in entries.items() if name not in model.module})
    if contents is not None:
        for name in sorted(model.buffer_names - model.module.keys()):
            contents.missing[name] = "DeepSpeed writes no file for a tied layer that has a forward_fn"


def _fingerprint(source: TorchFile) -> object:
    """Equal for the files of one tied module. Layers with only vectors, such as norms, can be equal by chance."""
    tensors = (
        [value for value in source.root.values() if type(value) is StoredTensor] if type(source.root) is dict else []
    )
    if source.directory and any(len(tensor.shape) > 1 for tensor in tensors):
        members = tuple(source.directory.fingerprint)
        if all(crc for _, crc in members):
            return tuple(source.root), tuple(tensors), members
    return source.file


class _TiedModules:
    """Finds the layer files of tied modules by their values. DeepSpeed does not record which layers they are."""

    def __init__(self, model: ModelFile, contents: ShardContents | None, reader: TensorReader) -> None:
        self._buffer_names = model.buffer_names
        self._reader = reader
        self._masters: dict[str, dict[str, list[Tensor]]] = {}  # by prefix and own name, those of all stages
        self._first_files: dict[str, TorchFile] = {}
        for parameter in contents.parameters if contents else ():
            if contents and parameter.name.startswith(_TIED):
                key, _, own = parameter.name.removeprefix(_TIED).partition(".")
                copies = [parameter.weight, *contents.drifted.get(parameter.name, ())]
                self._masters.setdefault(_TIED + key, {})[own] = copies

    def held_by(self, layer: TorchFile) -> str | None:
        """The prefix of the module whose every weight this file holds."""
        for prefix, masters in self._masters.items():
            expected = masters
            if first := self._first_files.get(prefix):
                frozen = [own for own in first.root.keys() - masters if f"{prefix}.{own}" not in self._buffer_names]
                stored = {own: first.root[own] for own in frozen if type(first.root[own]) is StoredTensor}
                expected = masters | {own: [first.tensor(tensor)] for own, tensor in stored.items()}
            if all(self._holds(layer, own, copies) for own, copies in expected.items()):
                self._first_files.setdefault(prefix, layer)
                return prefix
        return None

    def _holds(self, layer: TorchFile, own: str, copies: Sequence[Tensor]) -> bool:
        stored = layer.root.get(own)
        if type(stored) is not StoredTensor or any(math.prod(stored.shape) != copy.numel for copy in copies):
            return False
        dtype = stored.dtype if {stored.dtype, *(copy.dtype for copy in copies)} <= _TRAINING_DTYPES else None
        pairs = ([replace(copy, shape=stored.shape), layer.tensor(stored)] for copy in copies)
        return any(samples_equal(pair, self._reader, dtype) for pair in pairs)
