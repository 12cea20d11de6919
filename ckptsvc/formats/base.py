"""The interface of a checkpoint format. Nothing outside a format's package knows its file names or layout."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from ..catalog import Catalog, Checksums, Json, Tensor
from ..catalog.boxes import coordinates
from ..errors import DamagedCheckpoint, Unsupported
from ..options import ExportOptions
from ..planned import PlannedFile, PlannedFiles
from ..storage import File, Listing, Reader, Store


@dataclass(frozen=True)
class ReadOptions:
    """The options that decide which catalog a step gives."""

    shard_dirs: tuple[str, ...] = ()  # the folders of other nodes
    tp_rules: str | None = None  # the path of a file that says how tensor-parallel pieces join
    key: str | None = None  # which of several state dicts or models to read
    allow_missing: bool = False  # if the fp32 masters were deleted, read the 16-bit weights
    # A hint: a format may leave out optimizer state that is slow to parse, if the export of the weights stays the same.
    weights_only: bool = False
    # A hint: no tensor will be read, so a format may skip slow checks and checksums, and say so in `not_checked`.
    describe_only: bool = False

    @classmethod
    def of(cls, options: ExportOptions) -> ReadOptions:
        return cls(
            **{
                field.name: getattr(options, field.name)
                for field in fields(cls)
                if field.name not in ("weights_only", "describe_only")
            }
        )


DEFAULT_READ_OPTIONS = ReadOptions()


@dataclass
class Extras:
    """What a run needs to resume, besides its weights and optimizer state.

    Each tree holds plain values, tuples, bytes and numpy arrays, and a catalog `Tensor` for each torch tensor.
    """

    scheduler: Any = None
    loss_scaler: dict[str, float] | None = None  # scale, overflows_left and clean_steps, if the scale is dynamic
    client_state: dict[Any, Any] = field(default_factory=dict)
    random: dict[str, Any] = field(default_factory=dict)
    position: dict[str, Any] = field(default_factory=dict)  # the data loader's epoch, and the order of the gradients
    module: dict[str, Any] = field(default_factory=dict)  # state dict entries whose values differ by rank
    unreadable: list[str] = field(default_factory=list)  # where a pickled object was replaced by its class's name
    checksums: Mapping[File, Checksums] = field(default_factory=dict)  # for the tensors in these trees
    # By state dict name, the name in `named_parameters()` of each parameter outside the optimizer, where they differ.
    live_names: dict[str, str] = field(default_factory=dict)


class UnusedTensor(NamedTuple):
    keys: tuple[str, ...]  # its path in the saved dicts
    tensor: Tensor
    is_optimizer_state: bool


class PlanOptions(NamedTuple):
    """The run that will resume from a planned checkpoint."""

    world_size: int | None = None
    stage: int | None = None
    config: dict[str, Json] | None = None  # its DeepSpeed config, if that differs from the source's


class ResumeRequest(NamedTuple):
    """What `reshard` asks of `Format.plan`: a checkpoint that a trainer resumes from."""

    store: Store
    reader: Reader  # stays open until the files are written, so they may be planned on demand
    extras_of: Callable[[int], Extras]  # by rank of the source
    options: PlanOptions
    is_renamed: bool = False  # whether the catalog's names differ from the saved ones
    is_sharded: bool = True  # `Format.sharded` of the source


class ExportRequest(NamedTuple):
    """What `convert` asks of `Format.plan`: a transformed catalog as a folder with the assets, or as one file."""

    options: ExportOptions
    assets: Sequence[PlannedFile] = ()
    file_name: str | None = None


@dataclass(frozen=True)
class CheckpointPlan:
    files: PlannedFiles
    stage: int | None = None
    settings: dict[str, Json] = field(default_factory=dict)  # what the resuming run's config must have, by dotted key
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class UnusedData(NamedTuple):
    """Bytes of a file that no tensor of the catalog uses, but that the trainer loads when it resumes."""

    file: File
    checksums: Checksums
    floats: list[UnusedTensor]  # the float tensors among them
    checked_bytes: int = 0  # further bytes, which the format has found intact


class Format(ABC):
    """A format needs `name`, `is_own_file` and `read`. The other methods have defaults."""

    name: str  # also the `format` of its catalogs
    # False for a model in ordinary files. If a folder has both shards and such a model, the shards are used.
    sharded = True
    has_tags = False  # whether a step's folder may have any name, as the tag of a save_checkpoint call may
    has_iteration_file = False  # whether its run folder has a latest_checkpointed_iteration.txt

    @abstractmethod
    def is_own_file(self, name: str) -> bool:
        """Whether a file of this name belongs to a checkpoint of this format."""

    @abstractmethod
    def read(self, store: Store, paths: Sequence[str], options: ReadOptions) -> Catalog:
        """Read metadata alone. The first path is the step, and any others are its folders on other nodes.

        A format that offers several state dicts sets the catalog's `keys`, and `key` if it took one of them.
        """

    def recognises(self, listing: Listing) -> bool:
        """Whether this folder is a step."""
        return any(map(self.is_own_file, listing.files))

    def step_of_file(self, path: str) -> str:
        """The step that one of its files belongs to."""
        return path.rpartition("/")[0] if self.sharded else path

    def steps_of(self, listing: Listing) -> list[str]:
        """For an unsharded format: the paths of the steps in a folder that it recognises."""
        return [listing.path]

    def is_listed(self, listing: Listing, is_root: bool) -> bool:
        """For an unsharded format: whether a search of a tree reports this folder, which the format recognises."""
        return True

    def peek_step(self, store: Store, path: str) -> int | None:
        """The step number. Override it if that is cheaper than reading the catalog."""
        return self.read(store, [path], DEFAULT_READ_OPTIONS).training.step

    def folders(self, store: Store, path: str) -> list[str]:
        """The folders that hold the step's files."""
        return [path]

    def belongs_to_sibling(self, folder: str, parent: Listing) -> bool:
        """Whether the subfolder of this name is part of a step in another subfolder, and so no step by itself."""
        return False

    def config_dirs(self, store: Store, path: str) -> list[str]:
        """Where the model's config and tokenizer may lie, the nearest first. The last is the run's folder."""
        return [path, path.rpartition("/")[0] or "/"]

    def mesh(self, catalog: Catalog) -> dict[str, int]:
        """The size of each axis along which the run's ranks were arranged. Empty if the checkpoint does not say."""
        return dict(catalog.training.mesh)

    def place_in_mesh(self, catalog: Catalog, file: File) -> dict[str, int]:
        """The index on each axis of the rank that wrote the file, for the axes on which that is known."""
        mesh = catalog.training.mesh
        if file.rank is None or file.rank >= math.prod(mesh.values()):
            return {}
        return dict(zip(mesh, coordinates(file.rank, tuple(mesh.values())), strict=True))

    def find_damage(self, store: Store, path: str, on_one_node: bool) -> Iterator[DamagedCheckpoint]:
        """Check each file by itself, for a step that does not open: `read` stops at the first error."""
        return iter(())

    def may_hold_unused_data(self, file: File) -> bool:
        """Whether `unused_data` looks into this file of a catalog."""
        return False

    def unused_data(
        self, store: Store, catalog: Catalog, checked: Mapping[File, Checksums]
    ) -> Iterator[UnusedData | DamagedCheckpoint]:
        """For `verify`: what each file holds besides the `checked` ranges, or the error that hides it."""
        return iter(())

    def read_extras(self, store: Store, catalog: Catalog, rank: int) -> Extras:
        """As the data-parallel `rank` saved them."""
        return Extras()

    def plan(self, catalog: Catalog, request: ExportRequest | ResumeRequest) -> CheckpointPlan:
        """Lay out a catalog of any format as files of this format. The file that a loader opens first comes last.

        A format that is written for only one kind of request leaves the other to this method.
        """
        purpose = "a model" if isinstance(request, ExportRequest) else "a checkpoint to resume from"
        raise Unsupported(f"ckptsvc cannot write {purpose} in the format {self.name!r}.")
