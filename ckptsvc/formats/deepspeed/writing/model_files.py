"""The contents of the `*_model_states.pt` files that DeepSpeed's `load_checkpoint` reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....catalog import Catalog, Parameter, partition_numel
from ...torchfile.new_tensors import NewStorage, NewTensor, Runs, Size, copy_of
from ...torchfile.pickling import ordered_dict
from ...torchfile.writing import PickledTree
from .buffers import PlannedGroup
from .frozen import plan_frozen
from .passthrough import Passthrough, RankState
from .target import Target


class ModelFiles:
    """Stage 3 has one for each rank, and the other stages just one."""

    def __init__(
        self,
        catalog: Catalog,
        target: Target,
        passthrough: Passthrough,
        groups: Sequence[PlannedGroup],
        warnings: list[str],
    ) -> None:
        self._catalog = catalog
        self._target = target
        self.count = target.world_size if target.stage == 3 else 1
        buffers = [buffer for group in groups for buffer in group.buffers]
        self._trained = {parameter.name: buffer.dtype for buffer in buffers for parameter in buffer.parameters}
        self._entries = {parameter.name: self._module_entry(parameter) for parameter in catalog.stored}
        self._frozen = plan_frozen(catalog, target.stage, passthrough, self._trained, warnings)
        self._reusable: tuple[Any, PickledTree] | None = None  # with the tree of the file that it was made from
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
            "ds_version": passthrough.version,
        }

    def name(self, rank: int) -> str:
        return f"{f'zero_pp_rank_{rank}_' if self._target.stage == 3 else ''}mp_rank_00_model_states.pt"

    def pickled(self, rank: int, saved: RankState) -> PickledTree:
        """Ranks get the same pickle if their sources had the same, and no tensor in it is a rank's own."""
        source_root = saved.source.root if saved.source else None
        if self._reusable and self._reusable[0] is source_root:
            return self._reusable[1]
        pickled = PickledTree.of(self._tree(rank, saved), saved.copy_storage)
        if source_root is not None and self.count > 1 and not (self._frozen or saved.copied):
            self._reusable = (source_root, pickled)
        return pickled

    def _tree(self, rank: int, saved: RankState) -> dict[Any, Any]:
        catalog, entries = self._catalog, self._entries
        module: dict[str, Any] = {name: entries[parameter.name] for name, parameter in catalog.parameters.items()}
        # Stage 3's empty placeholder for a weight that it never stored would not load in another stage.
        dropped = catalog.missing if catalog.training.stage == 3 and self._target.stage < 3 else ()
        module |= {name: value for name, value in saved.module.items() if name not in module and name not in dropped}
        frozen = self._frozen or {}
        fragments = {
            key: self._fragment(p, rank) if self._target.stage == 3 else entries[p.name] for key, p in frozen.items()
        }
        shapes = {key: Size(parameter.weight.shape) for key, parameter in frozen.items()}
        return {
            **dict.fromkeys(("lr_scheduler", "data_sampler", "random_ltd")),
            **saved.entries,
            **self._common,
            "module": ordered_dict(module, saved.module_attributes),
            "frozen_param_shapes": ordered_dict(shapes) if self._frozen is not None else None,
            "frozen_param_fragments": ordered_dict(fragments) if fragments else None,
        }

    def _module_entry(self, parameter: Parameter) -> NewTensor:
        """Stages 1 and 2 run their first step with the state dict's weights, and not with the fp32 masters."""
        weight, copy = parameter.weight, parameter.working_copy
        dtype = self._trained.get(parameter.name, weight.dtype)
        if self._target.stage == 3 and parameter.kind != "buffer":
            return NewStorage(dtype, 0).tensor()
        return copy_of(copy if copy is not None and copy.dtype is dtype else weight, dtype)

    def _fragment(self, parameter: Parameter, rank: int) -> NewTensor:
        weight = parameter.weight
        length = partition_numel(weight.numel, self._target.world_size)
        runs = Runs.one(weight, rank * length, min(weight.numel, (rank + 1) * length))
        return NewStorage(weight.dtype, length, runs).tensor()
