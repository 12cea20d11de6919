"""The names of a step folder's files, which say which rank wrote each and what it holds."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ....errors import DamagedCheckpoint, FilesAbsent
from ....storage import Listing
from ...errors import missing_file_advice, missing_files

_RANK = r"zero_pp_rank_(?P<rank>0|[1-9][0-9]{0,8})_"
_MP = r"mp_rank_(?P<mp>[0-9]{2,9})"
_SHARD = re.compile(rf"(?P<bf16>bf16_)?(?:{_RANK})?{_MP}_?(?P<holds>model|optim)_states(?:\.pt)?")
_LAYER = re.compile(r"layer_(?P<layer>[0-9]{1,9})(-model_(?P<tp>[0-9]{1,9}))?-model_states\.pt")
_EXPERT = re.compile(rf"(layer_(?P<layer>[0-9]{{1,9}})_)?expert_(?P<expert>[0-9]{{1,9}})_{_MP}_model_states\.pt")
_EXPERT_OPTIMIZER = re.compile(rf"expp_rank_(?P<rank>[0-9]{{1,9}})_{_MP}_optim_states\.pt")
_UNIVERSAL_FOLDER = "zero"

# Each rank's paths; there are several where folders from several nodes repeat a file.
Paths = dict[int, list[str]]


def is_shard_name(name: str) -> bool:
    return name.endswith(".pt") and any(kind.fullmatch(name) for kind in (_SHARD, _LAYER, _EXPERT, _EXPERT_OPTIMIZER))


def rank_in(name: str) -> int | None:
    return ranks_in(name)[0]


def ranks_in(name: str) -> tuple[int | None, int | None]:
    """The data-parallel and the model-parallel rank."""
    match = _SHARD.fullmatch(name)
    return (int(match["rank"]) if match["rank"] else None, int(match["mp"])) if match else (None, None)


def place_in(name: str, tensor_degree: int) -> dict[str, int]:
    """The pipeline stage and the tensor-parallel rank, as far as the name tells them."""
    if layer := _LAYER.fullmatch(name):
        return {"tensor": int(layer["tp"] or 0)}
    if match := re.search(_MP, name):
        stage, rank = divmod(int(match["mp"]), tensor_degree)
        return {"pipeline": stage, "tensor": rank}
    return {}


def parts_in(name: str) -> list[tuple[str, str]]:
    """The layer, expert and expert-parallel numbers in a file name."""
    return re.findall(r"(layer|model|expert|expp_rank)_([0-9]+)", name)


def absent(folder: str, names: Sequence[str]) -> FilesAbsent:
    return missing_files(folder, [(name, rank_in(name)) for name in names])


@dataclass
class ShardNames:
    """The files of one model-parallel rank."""

    folder: str
    mp: int
    shared_model: list[str] = field(default_factory=list)  # stages 0 to 2 write one model file
    rank_models: Paths = field(default_factory=dict)  # stage 3 writes one for each rank
    optimizers: dict[str, Paths] = field(default_factory=dict)  # by prefix
    experts: dict[tuple[int, int], str] = field(default_factory=dict)  # by layer and global number
    expert_optimizers: dict[int, str] = field(default_factory=dict)  # stage 0, by expert-parallel rank

    @property
    def infix(self) -> str:
        return f"mp_rank_{self.mp:02d}"

    def first_model(self) -> tuple[str, int | None]:
        """The path and rank of the model file that describes the rest."""
        if self.shared_model and self.rank_models:
            raise DamagedCheckpoint(
                f"{self.folder} holds two saves: {os.path.basename(self.shared_model[0])} is from stage 0, 1 or 2, and "
                "zero_pp_rank_*_model_states.pt from stage 3. Move the files of the older one away.",
                "shard_mismatch",
            )
        if self.shared_model:
            return self.shared_model[0], None
        if not self.rank_models:
            raise FilesAbsent(
                f"{self.folder} lacks its model file, which rank 0 writes: {self.infix}_model_states.pt, or in stage 3 "
                f"zero_pp_rank_0_{self.infix}_model_states.pt. {missing_file_advice()}",
                files=[(f"{self.infix}_model_states.pt", None)],
            )
        self.require_models(1)
        return self.rank_models[0][0], 0

    def optimizer_prefix(self, trained_in_bf16: bool) -> str:
        """`bf16_` or nothing. A tag that was saved twice can hold optimizer files of both kinds."""
        return next(iter(self.optimizers)) if len(self.optimizers) == 1 else "bf16_" if trained_in_bf16 else ""

    def require_models(self, world_size: int) -> None:
        self._require(self.rank_models, world_size, "", "model")

    def require_optimizers(self, prefix: str, world_size: int) -> None:
        self._require(self.optimizers.get(prefix, {}), world_size, prefix, "optim")

    def _require(self, paths: Paths, world_size: int, prefix: str, holds: str) -> None:
        if ranks := [rank for rank in range(world_size) if rank not in paths]:
            raise self.absent_files(ranks, prefix, holds)

    def absent_files(self, ranks: Sequence[int], prefix: str, holds: str) -> FilesAbsent:
        return absent(self.folder, [f"{prefix}zero_pp_rank_{rank}_{self.infix}_{holds}_states.pt" for rank in ranks])


@dataclass
class StepNames:
    folder: str
    by_mp: dict[int, ShardNames] = field(default_factory=dict)
    layers: dict[int, dict[int, str]] = field(default_factory=dict)  # a pipeline's, by tensor-parallel rank and number
    universal: str | None = None  # the `zero` folder of a universal checkpoint

    def of(self, mp: int) -> ShardNames:
        return self.by_mp.setdefault(mp, ShardNames(self.folder, mp))


def sort_names(listings: Sequence[Listing]) -> StepNames:
    step = StepNames(listings[0].path)
    for listing in listings:
        for name in listing.files:
            if name.endswith(".pt"):
                _sort_name(name, listing.child(name), step)
    if _UNIVERSAL_FOLDER in listings[0].folders and not any(names.optimizers for names in step.by_mp.values()):
        step.universal = listings[0].child(_UNIVERSAL_FOLDER)
    return step


def _sort_name(name: str, path: str, step: StepNames) -> None:
    if match := _SHARD.fullmatch(name):
        names = step.of(int(match["mp"]))
        if match["rank"] is None:
            if match["holds"] == "model" and not match["bf16"]:
                names.shared_model.append(path)
        elif match["holds"] == "optim":
            names.optimizers.setdefault(match["bf16"] or "", {}).setdefault(int(match["rank"]), []).append(path)
        elif not match["bf16"]:
            names.rank_models.setdefault(int(match["rank"]), []).append(path)
    elif match := _LAYER.fullmatch(name):
        step.layers.setdefault(int(match["tp"] or 0), {}).setdefault(int(match["layer"]), path)
    elif match := _EXPERT.fullmatch(name):
        step.of(int(match["mp"])).experts.setdefault((int(match["layer"] or 0), int(match["expert"])), path)
    elif match := _EXPERT_OPTIMIZER.fullmatch(name):
        step.of(int(match["mp"])).expert_optimizers.setdefault(int(match["rank"]), path)


def merge_sequence_ranks(names: StepNames) -> None:
    """Undo a naming quirk of Ulysses sequence parallelism, in a run that records one model-parallel rank.

    Before release 0.20, a file's name has its sequence-parallel rank in place of the model-parallel rank. The files of
    a real second model-parallel rank include a data-parallel rank 0, and are not merged.
    """
    first, *others = (names.by_mp[mp] for mp in sorted(names.by_mp))
    for other in others:
        ranks = [rank for paths in (other.rank_models, *other.optimizers.values()) for rank in paths]
        taken = {rank for paths in (first.rank_models, *first.optimizers.values()) for rank in paths}
        if ranks and not other.shared_model and min(ranks) >= other.mp and taken.isdisjoint(ranks):
            first.rank_models |= other.rank_models
            for prefix, paths in other.optimizers.items():
                first.optimizers.setdefault(prefix, {}).update(paths)
            del names.by_mp[other.mp]
