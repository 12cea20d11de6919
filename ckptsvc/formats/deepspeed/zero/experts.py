"""Mixtures of experts. An expert's file has its global number, but the optimizer's names have its local number."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from .... import limits
from ....catalog import WEIGHT, Box, Parameter, Tensor, Tile, TilingError, tiled
from ....catalog.wrappers import unwrapped
from ...errors import unsupported
from ...torchfile import StoredTensor, fields
from ...torchfile.values import is_count
from ..contents import ShardContents
from ..files.consistency import mismatch
from ..files.model_file import ModelFile
from ..files.names import ShardNames, absent
from ..files.step_files import StepFiles

_EXPERT = re.compile(
    r"(?P<layer>(.+\.)?deepspeed_moe\.)experts\.deepspeed_experts\.(?P<number>[0-9]{1,9})\.(?P<own>.+)"
)
_FUSED_WEIGHTS = ("w1", "w2", "w3")
FUSED_ENDINGS = tuple(f".experts.{weight}" for weight in _FUSED_WEIGHTS)
_WITH_TENSOR_PARALLELISM = "experts that are spread over the tensor-parallel ranks"
T = TypeVar("T")


class _Fused(NamedTuple):
    """One of AutoEP's weights, whose first dimension counts the experts."""

    experts: int
    held: list[list[int]]  # by expert-parallel rank
    copy: Tensor | None  # from the experts' files, which stage 3 does not write


class Experts:
    """The constructor adds the experts' tensors to the model's state dict."""

    def __init__(self, files: StepFiles, names: ShardNames, model: ModelFile, tensor_parallel: bool) -> None:
        self._files, self._names, self._model, self._tensor_parallel = files, names, model, tensor_parallel
        self._counts: dict[str, int] = {}  # by layer
        self._fused: dict[str, _Fused] = {}
        self.degree = 1
        fused_layers = {entry.get("moe_layer_id"): entry for entry in _fused_layers(model)}
        if fused_layers and tensor_parallel:
            raise unsupported(names.folder, _WITH_TENSOR_PARALLELISM)
        for number, count in enumerate(fields.list_of(model.tree.get("num_experts"), int, model.file, "num_experts")):
            if number not in fused_layers:
                self._add_layer(number, count)
        for entry in fused_layers.values():
            self._add_fused_layer(entry)
        tie_routers(model)
        of_buffers = {match.group("layer", "own") for match in map(_EXPERT.fullmatch, model.buffer_names) if match}
        matches = filter(None, map(_EXPERT.fullmatch, model.module))
        model.buffer_names.update(match[0] for match in matches if match.group("layer", "own") in of_buffers)

    def owns(self, name: str) -> bool:
        return name in self._fused or _EXPERT.fullmatch(name) is not None

    def ranks_by_ep_rank(self, ranks: Sequence[T], size: int) -> list[Sequence[T]]:
        """For each expert-parallel rank, the `size` data-parallel ranks over which its experts are partitioned."""
        degree, rest = divmod(len(ranks), size)
        if rest:
            raise unsupported(self._names.folder, _WITH_TENSOR_PARALLELISM)
        self.degree = max(self.degree, degree)
        if fields.lookup(self._model.config, "use_data_before_expert_parallelism"):
            return [ranks[ep_rank * size : (ep_rank + 1) * size] for ep_rank in range(degree)]
        return [ranks[ep_rank::degree] for ep_rank in range(degree)]

    def gather(self, ep_ranks: Sequence[Sequence[Parameter]]) -> list[Parameter]:
        """Give global names to the parameters of the expert-parallel ranks, which all use the same local names."""
        gathered = []
        for alike in zip(*ep_ranks, strict=True):
            name = alike[0].name
            if name in self._fused:
                gathered.append(self._stack(alike, self._fused[name]))
                continue
            match = _EXPERT.fullmatch(name)
            if not match or match["layer"] not in self._counts:
                raise unsupported(self._names.folder, f"{name} in a group of experts, though it is no expert's")
            per_rank, rest = divmod(self._counts[match["layer"]], len(ep_ranks))
            if rest or int(match["number"]) >= per_rank:
                raise fields.malformed(self._model.file, f"the number of experts for {name}")
            for ep_rank, parameter in enumerate(alike):
                number = ep_rank * per_rank + int(match["number"])
                gathered.append(replace(parameter, name=name[: match.start("number")] + f"{number}.{match['own']}"))
        return gathered

    def held_by_others(self, ep_rank: int, degree: int) -> set[str]:
        self.degree = max(self.degree, degree)
        matches = filter(None, map(_EXPERT.fullmatch, self._model.module))
        return {m[0] for m in matches if int(m["number"]) * degree // self._counts.get(m["layer"], 1) != ep_rank}

    def complete(self, contents: ShardContents) -> None:
        """Add the fused weights that the optimizer does not have, and check that no expert's state is missing."""
        placed = {parameter.name for parameter in contents.parameters}
        for name, fused in self._fused.items():
            if name not in placed and fused.copy is not None:
                contents.parameters.append(Parameter(name, contents.default_kind, fused.copy))
        matches = list(filter(None, map(_EXPERT.fullmatch, self._model.module)))
        trained = {match.group("layer", "own") for match in matches if match[0] in placed}
        lacking = [m[0] for m in matches if m[0] not in placed and m.group("layer", "own") in trained]
        if contents.stage == 0 and lacking and not contents.optimizer_problem:
            contents.optimizer_problem = f"no expp_rank_*_optim_states.pt file holds the state of {lacking[0]}"
            contents.warnings.append(f"Some experts come from the model's own copy: {contents.optimizer_problem}.")

    def _layer_files(self, layer: int, count: Any) -> list[str]:
        if not is_count(count) or not 0 < count <= limits.TENSORS:
            raise fields.malformed(self._model.file, "num_experts")
        names = self._names
        if lacking := [number for number in range(count) if (layer, number) not in names.experts]:
            if self._tensor_parallel:
                raise unsupported(names.folder, f"{_WITH_TENSOR_PARALLELISM} (or lacks some of their files)")
            raise absent(names.folder, [f"layer_{layer}_expert_{n}_{names.infix}_model_states.pt" for n in lacking])
        return [names.experts[layer, number] for number in range(count)]

    def _add_layer(self, layer: int, count: int) -> None:
        entries, prefix = {}, ""
        for number, path in enumerate(self._layer_files(layer, count)):
            source = self._files.open(path)
            for key, value in fields.expect(source.root, dict, source.file, "the expert's state dict").items():
                match = _EXPERT.fullmatch(unwrapped(str(key)).lstrip("."))
                if not match or int(match["number"]) != number or prefix not in ("", match["layer"]):
                    raise mismatch(source.file, self._model.file, f"it holds {key}")
                prefix = match["layer"]
                entries[match[0]] = self._model.link(source, value)
        if prefix in self._counts:
            raise mismatch(source.file, self._model.file, "it holds the experts of another layer")
        self._counts[prefix] = count
        self._model.add_entries(entries, after=prefix)

    def _add_fused_layer(self, entry: dict[Any, Any]) -> None:
        model, file = self._model, self._model.file
        prefix = unwrapped(fields.expect(entry.get("expert_key_prefix"), str, file, "ds_autoep_layers"))
        count, degree = (fields.expect(entry.get(key), int, file, key) for key in ("num_experts", "ep_size"))
        if not 0 < degree <= count <= limits.TENSORS:
            raise fields.malformed(file, "ds_autoep_layers")
        self.degree = max(self.degree, degree)
        held = [list(range(ep_rank * count // degree, (ep_rank + 1) * count // degree)) for ep_rank in range(degree)]
        if (recorded := fields.lookup(entry, "expert_placement", "ranks")) is not None:
            ep_ranks = fields.list_of(recorded, dict, file, "expert_placement")
            held = [fields.list_of(ep_rank.get("experts"), int, file, "expert_placement") for ep_rank in ep_ranks]
        paths = [] if self._names.rank_models else self._layer_files(entry.get("moe_layer_id", 0), count)
        sources = [self._files.open(path) for path in paths]
        for weight in _FUSED_WEIGHTS:
            rows = []
            for number, source in enumerate(sources):
                key = f"{entry['expert_key_prefix']}.{weight}.{number}"
                stored = fields.expect(fields.lookup(source.root, key), StoredTensor, source.file, key)
                row = stored._replace(shape=(1, *stored.shape), strides=(0, *stored.strides))
                rows.append(Tile.at((number, *(0 for _ in stored.shape)), model.tensor(model.link(source, row))))
            copy = self._tiled(f"{prefix}.{weight}", count, rows) if rows else None
            self._fused[f"{prefix}.{weight}"] = _Fused(count, held, copy)
        model.add_entries(
            dict.fromkeys(f"{prefix}.{weight}" for weight in _FUSED_WEIGHTS), after=prefix.rpartition(".")[0]
        )

    def _stack(self, ep_ranks: Sequence[Parameter], fused: _Fused) -> Parameter:
        first = ep_ranks[0]
        if len(ep_ranks) != len(fused.held):
            raise fields.malformed(self._model.file, f"the expert-parallel size of {first.name}")
        zeros = (0,) * (len(first.weight.shape) - 1)
        tensors = {}
        for state in first.tensors:
            rows = [
                Tile(Box((number, *zeros), (1, *first.weight.shape[1:])), ep_rank.tensors[state], (local, *zeros))
                for ep_rank, numbers in zip(ep_ranks, fused.held, strict=True)
                for local, number in enumerate(numbers)
            ]
            tensors[state] = self._tiled(first.name, fused.experts, rows)
        return replace(first, weight=tensors.pop(WEIGHT), states=tensors, working_copy=fused.copy)

    def _tiled(self, name: str, count: int, rows: list[Tile]) -> Tensor:
        try:
            return tiled((count, *rows[0].box.shape[1:]), rows)
        except TilingError as problem:
            raise fields.malformed(self._model.file, f"the placement of {name}, whose pieces {problem},") from None


def tie_routers(model: ModelFile) -> None:
    """AutoEP holds its router under the original gate's name too, a tie that DeepSpeed does not record."""
    for entry in _fused_layers(model):
        layer = unwrapped(str(entry.get("expert_key_prefix"))).removesuffix("experts")
        held: dict[str, set[str]] = {}
        for name in model.module:
            if name.startswith(layer):
                holder, _, own = name.removeprefix(layer).partition(".")
                held.setdefault(holder, set()).add(own)
        for holder, names in held.items():
            if holder != "router" and names == held.get("router"):
                model.recorded_ties.update({f"{layer}{holder}.{own}": f"{layer}router.{own}" for own in names})


def _fused_layers(model: ModelFile) -> list[dict[Any, Any]]:
    layers = model.tree.get("ds_autoep_layers") or model.tree.get("autoep_layers") or []
    return fields.list_of(layers, dict, model.file, "ds_autoep_layers")
