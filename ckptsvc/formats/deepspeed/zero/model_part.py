"""One model-parallel rank's part of the model, put together from the files of its data-parallel ranks."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ....catalog import Parameter
from ....errors import DamagedCheckpoint, FilesAbsent
from ....wording import counted, option
from ...torchfile import TorchFile
from ...torchfile.fields import lookup
from ..contents import ShardContents
from ..files import consistency, nvme
from ..files.model_file import ModelFile
from ..files.names import ShardNames
from ..files.optimizer_file import OptimizerFile, read_optimizer_file
from ..files.step_files import StepFiles
from .frozen import FrozenPieces
from .partitions import place_parameters

if TYPE_CHECKING:
    from .experts import Experts


class ModelPart:
    def __init__(self, files: StepFiles, names: ShardNames) -> None:
        self._files = files
        self.names = names
        self.model = ModelFile(files.open(*names.first_model()))
        if self.model.lacks_metadata and names.optimizers:
            paths = names.optimizers.get(names.optimizer_prefix(self.model.precision == "bf16"), {})
            for rank in sorted(paths)[:1]:
                self.model.learn_from(files.opener.open(files.store.file(paths[rank][0], rank)))
        self.model.require_readable(names.folder)
        self.experts: Experts | None = None
        self.ranks: list[OptimizerFile] = []

    @property
    def is_partitioned(self) -> bool:
        model = self.model
        if model.lacks_metadata:
            return bool(self.names.optimizers)
        return model.partitioned_shapes is not None or model.is_bf16_pipeline

    @property
    def has_lost_optimizer_files(self) -> bool:
        """Whether this is a stage 1 or 2 step without any optimizer file. Its model file still has every weight."""
        return self.is_partitioned and not self.names.optimizers and not self.names.rank_models

    def optimizer_files_error(self, suggest_16_bit: bool = False) -> FilesAbsent:
        prefix = self.names.optimizer_prefix(self.model.precision == "bf16")
        error = self.names.absent_files(range(self.model.world_size or 1), prefix, "optim")
        if not suggest_16_bit:
            return error
        advice = f"If they were deleted, {option('allow_missing', True)} exports the weights in {self.model.file.name}."
        error = FilesAbsent(f"{error} {advice}", files=error.files)
        error.option = "allow_missing"
        return error

    def without_optimizer_files(self) -> ShardContents:
        model = self.model
        self.compare_model_files(1)
        warning = f"The optimizer files are missing, so the weights come from {model.file.name}"
        warning += "." if model.precision == "fp32" else f", in {model.precision}, and not from the fp32 masters."
        contents = ShardContents(model.configured_stage or 0, model.world_size, warnings=[warning])
        contents.optimizer_problem = "the step's optimizer files are missing"
        trained = {name for shapes in model.partitioned_shapes or () for name in shapes}
        contents.parameters = [
            Parameter(name, "trainable", model.tensor(stored))
            for name, stored in model.tensors.items()
            if name in trained
        ]
        if unlisted := sorted(trained - model.module.keys()):
            contents.default_kind = "unknown"
            others = model.tensors.keys() - trained - model.buffer_names - model.frozen_shapes.keys()
            if len(others) < len(unlisted):  # otherwise the state dict may have renamed them
                contents.missing = dict.fromkeys(unlisted, "only the missing optimizer files held it")
        return contents

    def read_experts(self, tensor_parallel: bool) -> None:
        if self.names.experts or self.model.has_experts:
            from .experts import Experts

            self.experts = Experts(self._files, self.names, self.model, tensor_parallel)

    def place_partitions(self) -> ShardContents:
        model, names = self.model, self.names
        self.ranks = self._read_optimizer_files()
        first = self.ranks[0]
        if (first.stage == 3) != bool(names.rank_models):
            raise consistency.mismatch(first.file, model.file, "just one of them is from stage 3")
        frozen = self.compare_model_files(first.world_size)
        if model.partitioned_shapes is None:
            from . import slice_mappings

            derive = slice_mappings.shapes_from_module if model.lacks_metadata else slice_mappings.flat_shapes
            model.partitioned_shapes = derive(model, self.ranks)
            if model.partitioned_shapes is None:
                return slice_mappings.without_masters(model, first)
        if first.stage == 3:
            nvme.locate_swapped(self._files, model, self.ranks, names.folder)
        contents = place_parameters(model, self.ranks, self.experts, names.folder)
        if frozen:
            frozen.place(contents)
        return contents

    def require_unpartitioned(self) -> None:
        if self.names.rank_models or self.model.configured_stage:
            raise DamagedCheckpoint(
                f"{self.model.file} is from a ZeRO run but does not list its parameters, so its shards cannot be "
                "joined. If the script passed `param_shapes` in client_state, save again without it.",
                "malformed_file",
                file=self.model.file.path,
                rank=self.model.file.rank,
            )
        self.compare_model_files(1)

    def open_expert_optimizers(self) -> dict[int, TorchFile]:
        """Stage 0's optimizer files, by expert-parallel rank. Under ZeRO, older releases write empty ones."""
        holders = {ep_rank: self._files.open(path) for ep_rank, path in sorted(self.names.expert_optimizers.items())}
        if (
            self.model.lacks_metadata
            and self.model.step
            and not any(lookup(h.root, "optimizer") for h in holders.values())
        ):
            self.names.require_optimizers("", self.model.world_size or 1)
        return holders or {0: self.model.source}

    def compare_model_files(self, world_size: int) -> FrozenPieces | None:
        """Check that the model files agree. Stage 3 has one for each rank, and other stages may for each node."""
        names, pieces = self.names, None
        paths_by_rank: dict[int | None, list[str]] = {None: names.shared_model}
        if names.rank_models:
            names.require_models(world_size)
            pieces = FrozenPieces(self.model, world_size)
            paths_by_rank = {rank: names.rank_models[rank] for rank in range(world_size)}
        first = self.model
        self._files.expect([(p, rank) for rank, paths in paths_by_rank.items() for p in paths if p != first.file.path])
        properties, model = [], first
        usual = None if pieces and first.frozen_shapes else first.source  # frozen pieces have to be located
        for rank, paths in paths_by_rank.items():
            for path in paths:
                if path != first.file.path:
                    model = model.sibling(self._files.open(path, rank, usual))
                    if model.lacks_metadata:
                        model.version = first.version
                properties.append((model.file, consistency.model_properties(model)))
                if pieces is not None and path == paths[0]:
                    pieces.add(model)
                    model.record_checksums()
        consistency.require_agreement(properties, consistency.expected_of_tag(os.path.basename(names.folder)))
        return pieces

    def _read_optimizer_files(self) -> list[OptimizerFile]:
        model, names = self.model, self.names
        prefix = names.optimizer_prefix(model.precision == "bf16")
        paths = names.optimizers.get(prefix, {})
        if not paths:
            names.require_optimizers(prefix, model.world_size or 1)
        lowest = self._read_optimizer_file(paths[min(paths)], min(paths))
        # If the model file confirms the world size, files of higher ranks are left over from an earlier save.
        world_size = lowest.world_size if lowest.world_size == model.world_size else max(paths) + 1
        others = [rank for rank in sorted(paths)[1:] if rank < world_size]
        self._files.expect([(path, rank) for rank in others for path in paths[rank]])
        ranks = [lowest]
        for rank in others:
            ranks.append(self._read_optimizer_file(paths[rank], rank))
            if ranks[-1].gaps == lowest.gaps:
                ranks[-1].gaps = lowest.gaps  # share one list, which has an entry for each tensor
        if self.experts:
            ranks = [rank.ordered_like(lowest) for rank in ranks]
        expected = {
            "world size": model.world_size,
            "optimizer step": [consistency.expected_optimizer_step(model)] * len(lowest.buffers),
            "DeepSpeed version": model.version,
        }
        consistency.require_agreement([(rank.file, consistency.optimizer_properties(rank)) for rank in ranks], expected)
        names.require_optimizers(prefix, lowest.world_size)
        if len(ranks) > lowest.world_size:
            raise consistency.mismatch(ranks[-1].file, model.file, f"it is one of {counted(lowest.world_size, 'rank')}")
        return ranks

    def _read_optimizer_file(self, paths: list[str], rank: int) -> OptimizerFile:
        source, *repeats = (self._files.open(path, rank) for path in paths)
        for repeat in repeats:
            if _contents(repeat) != _contents(source):
                raise consistency.mismatch(repeat.file, source.file, "both are this rank's file, but they differ")
        # Where only experts were trained, no group is split over all the ranks.
        result = read_optimizer_file(source, self.model.world_size if self.experts else None)
        if self.model.partitioned_shapes is not None:
            result.slices = None  # frees memory: `param_shapes` has the same information
        return result


def _contents(source: TorchFile) -> object:
    return source.directory.fingerprint if source.directory else source.file.size
