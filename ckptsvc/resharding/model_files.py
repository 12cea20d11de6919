"""The object trees of the `*_model_states.pt` files that DeepSpeed's `load_checkpoint` reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..catalog import Catalog, Parameter, partition_numel
from ..errors import ExportRefused
from ..wording import counted, some
from .buffers import PlannedGroup
from .carried import Carried, Carrier
from .pickling import ordered_dict
from .storages import NewStorage, NewTensor, Run, Size, copy_of
from .target import Target


class ModelFiles:
    """Stage 3 has one for each rank, and the other stages just one."""

    def __init__(
        self, catalog: Catalog, target: Target, carrier: Carrier, groups: Sequence[PlannedGroup], warnings: list[str]
    ) -> None:
        self._catalog = catalog
        self._target = target
        self.count = target.world_size if target.stage == 3 else 1
        buffers = [buffer for group in groups for buffer in group.buffers]
        self._trained = {parameter.name: buffer.dtype for buffer in buffers for parameter in buffer.parameters}
        self._entries = {parameter.name: self._module_entry(parameter) for parameter in catalog.stored}
        lacks_frozen = carrier.excludes_frozen or bool(catalog.missing)
        self._lists_frozen = target.stage >= 2 and not lacks_frozen
        self._frozen = [p for p in catalog.stored if p.kind != "buffer" and p.name not in self._trained]
        if lacks_frozen:
            warnings.append(self._without_frozen(carrier.excludes_frozen))
        training, named = catalog.training, catalog.parameters.items()
        self._common = {
            "global_steps": training.step or 0,
            "skipped_steps": training.skipped_steps or 0,
            **({} if training.samples is None else {"global_samples": training.samples}),
            "buffer_names": [name for name, p in named if p.kind == "buffer" and not name.endswith("_extra_state")],
            "optimizer": None,
            "param_shapes": [ordered_dict({p.name: Size(p.weight.shape) for p in b.parameters}) for b in buffers],
            "shared_params": {name: p.name for name, p in named if name != p.name and p.kind != "buffer"},
            "dp_world_size": target.world_size,
            "mp_world_size": 1,
            "ds_config": target.full_config(),
            "ds_version": carrier.version,
        }

    def name(self, rank: int) -> str:
        return f"{f'zero_pp_rank_{rank}_' if self._target.stage == 3 else ''}mp_rank_00_model_states.pt"

    def tree(self, rank: int, carried: Carried) -> dict[Any, Any]:
        catalog, entries = self._catalog, self._entries
        module: dict[str, Any] = {name: entries[parameter.name] for name, parameter in catalog.parameters.items()}
        # A stage 3 placeholder of a weight that was never stored fits only stage 3.
        unfit = catalog.missing if catalog.training.stage == 3 and self._target.stage < 3 else ()
        module |= {name: value for name, value in carried.module.items() if name not in module and name not in unfit}
        keys = carried.frozen_keys
        frozen = {keys.get(p.name, p.name): p for p in self._frozen if self._lists_frozen}
        pieces = {
            key: self._piece(p, rank) if self._target.stage == 3 else entries[p.name] for key, p in frozen.items()
        }
        shapes = {key: Size(parameter.weight.shape) for key, parameter in frozen.items()}
        return {
            **dict.fromkeys(("lr_scheduler", "data_sampler", "random_ltd")),
            **carried.entries,
            **self._common,
            "module": ordered_dict(module, carried.module_attributes),
            "frozen_param_shapes": ordered_dict(shapes) if self._lists_frozen else None,
            "frozen_param_fragments": ordered_dict(pieces) if pieces else None,
        }

    def _without_frozen(self, on_purpose: bool) -> str:
        """DeepSpeed leaves a frozen weight in under its second name, as a tied head. Stage 3 restores all or none."""
        missing = self._catalog.missing
        known = f" (at least {counted(len(missing), 'weight')}: {some(missing, 3)})" if missing else ""
        held = [parameter.name for parameter in self._frozen if parameter.weight.numel and self._target.stage == 3]
        if held and not on_purpose:
            raise ExportRefused(
                f"{self._catalog.path} lacks some frozen weights ({some(missing, 3)}) and holds others "
                f"({some(held, 3)}), and stage 3 restores all or none. Use --stage 2.",
                "weights_missing",
            )
        dropped = f", and stage 3 cannot restore only some, so {some(held, 3)} went too" if held else ""
        return (
            f"The checkpoint never stored the frozen weights{known}{dropped}. The resuming script must load them "
            "itself and pass load_module_strict=False, as the Hugging Face Trainer does for a PEFT model."
        )

    def _module_entry(self, parameter: Parameter) -> NewTensor:
        """Stages 1 and 2 compute their first step with these, and not with the masters."""
        weight, copy = parameter.weight, parameter.working_copy
        dtype = self._trained.get(parameter.name, weight.dtype)
        if self._target.stage == 3 and parameter.kind != "buffer":
            return NewStorage(dtype, 0).tensor()
        return copy_of(copy if copy is not None and copy.dtype is dtype else weight, dtype)

    def _piece(self, parameter: Parameter, rank: int) -> NewTensor:
        weight = parameter.weight
        length = partition_numel(weight.numel, self._target.world_size)
        run = Run(0, weight, rank * length, min(weight.numel, (rank + 1) * length))
        return NewStorage(weight.dtype, length, [run]).tensor()
