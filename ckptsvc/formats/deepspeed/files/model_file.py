"""The `*_model_states.pt` file: the module's state dict, the parameters' order, and the run's counters."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from zlib_ng.zlib_ng import crc32

from .... import limits
from ....catalog import DType, Tensor, Training
from ....catalog.wrappers import unwrapped
from ....storage import File
from ...errors import unsupported
from ...torchfile import StoredTensor, TorchFile, fields
from ...torchfile.values import Storage

OLDEST_RELEASE = (0, 6)
_SHARED_BETWEEN_RANKS = ("layout_digest", "frozen_fragments")
T = TypeVar("T")


@dataclass
class ModelFile:
    source: TorchFile

    def __post_init__(self) -> None:
        self.tree: dict[Any, Any] = fields.expect(self.source.root, dict, self.file, "the top-level dict")
        self.step = fields.count_or_none(self.tree.get("global_steps"))
        self.skipped_steps = fields.count_or_none(self.tree.get("skipped_steps"))
        self.world_size = fields.count_or_none(self.tree.get("dp_world_size"))
        self.version = self.source.plain(self.tree.get("ds_version"))
        self.config = self.tree.get("ds_config")
        self.model_ranks = fields.count_or_none(self.tree.get("mp_world_size")) or 1
        if max(self.world_size or 1, self.model_ranks) > limits.RANKS:
            raise limits.exceeded(self.file, "ranks", limits.RANKS)
        self._linked: dict[Storage, tuple[TorchFile, Storage]] = {}

    @property
    def file(self) -> File:
        return self.source.file

    @property
    def lacks_metadata(self) -> bool:
        """For a mixture of experts, older releases write no version, config, shapes or buffer names."""
        return type(self.tree.get("num_experts")) is list and "ds_version" not in self.tree

    @property
    def is_bf16_pipeline(self) -> bool:
        """Whether this is a bf16 pipeline without ZeRO. Its optimizer is still partitioned."""
        partitioned = fields.lookup(self.tree, "optimizer", "group_paddings") is not None
        return partitioned and self.tree.get("param_shapes") is None

    @property
    def has_experts(self) -> bool:
        fused = self.tree.get("ds_autoep_layers") or self.tree.get("autoep_layers")
        return bool(fused) or any("deepspeed_moe." in name for name in self.module)

    def sibling(self, source: TorchFile) -> ModelFile:
        """Another rank's model file. If its pickle is the same as this one's, the parsed tables are shared."""
        other = ModelFile(source)
        if source.root is self.tree:
            other.__dict__.update(
                {table: self.__dict__[table] for table in _SHARED_BETWEEN_RANKS if table in self.__dict__}
            )
        return other

    def learn_from(self, optimizer: TorchFile) -> None:
        self.version = optimizer.plain(fields.lookup(optimizer.root, "ds_version"))
        self.config = optimizer.plain(fields.lookup(optimizer.root, "ds_config"))

    @cached_property
    def release(self) -> tuple[int, ...] | None:
        """None for a build that does not know its version. Releases before 0.4 recorded none."""
        if self.version is None:
            return None if self.lacks_metadata else (0, 3)
        match = re.match(r"([0-9]{1,4})\.([0-9]{1,4})(?:\.([0-9]{1,4}))?", str(self.version))
        release = tuple(int(part or 0) for part in match.groups()) if match else ()
        return release if any(release) else None

    @cached_property
    def module(self) -> dict[str, Any]:
        """The state dict. For a pipeline it is empty until the layer files have been added."""
        saved = self.tree.get("module")
        module = {} if saved is None else fields.expect(saved, dict, self.file, "module")
        if set(map(type, module)) - {str}:
            raise fields.malformed(self.file, "a name in module")
        return dict(module)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return {name: value for name, value in self.module.items() if type(value) is StoredTensor}

    @cached_property
    def buffer_names(self) -> set[str]:
        names = fields.list_of(self.tree.get("buffer_names", []), str, self.file, "buffer_names")
        return set(map(self.key, names))

    @cached_property
    def partitioned_shapes(self) -> list[fields.Shapes] | None:
        """The parameters of each flat buffer, in storage order. None where the optimizer is not partitioned."""
        if self.tree.get("param_shapes") is None:
            return None
        buffers = fields.list_of(self.tree["param_shapes"], dict, self.file, "param_shapes")
        return [self._by_key(fields.shapes(shapes, self.file, "param_shapes")) for shapes in buffers]

    @property
    def trainable_names(self) -> list[str]:
        """The names as they were saved. Unlike `partitioned_shapes`, this does not need the complete state dict."""
        buffers = fields.list_of(self.tree.get("param_shapes") or [], dict, self.file, "param_shapes")
        return [name for shapes in buffers for name in shapes]

    @cached_property
    def frozen_shapes(self) -> fields.Shapes:
        return self._by_key(fields.shapes(self.tree.get("frozen_param_shapes"), self.file, "frozen_param_shapes"))

    @cached_property
    def frozen_fragments(self) -> dict[str, StoredTensor]:
        key = "frozen_param_fragments"
        return self._by_key(fields.named(self.tree.get(key), StoredTensor, self.file, key))

    @cached_property
    def layout_digest(self) -> int:
        """A checksum of the names and shapes of all parameters."""
        return crc32(repr((self.partitioned_shapes, self.frozen_shapes)).encode(errors="replace"))

    @cached_property
    def recorded_ties(self) -> dict[str, str]:
        ties = fields.named(self.tree.get("shared_params"), str, self.file, "shared_params")
        return {self.key(alias): self.key(name) for alias, name in ties.items()}

    @property
    def configured_stage(self) -> int | None:
        return fields.count_or_none(fields.lookup(self.config, "zero_optimization", "stage"))

    @cached_property
    def precision(self) -> str:
        for precision, key in (("bf16", "bf16"), ("bf16", "bfloat16"), ("fp16", "fp16")):
            if fields.lookup(self.config, key, "enabled") is True:
                return precision
        dtypes = {tensor.dtype for name, tensor in self.tensors.items() if name not in self.buffer_names}
        return "bf16" if dtypes == {DType.BF16} else "fp16" if dtypes == {DType.F16} else "fp32"

    def training(self, stage: int, world_size: int | None) -> Training:
        return Training(
            step=self.step,
            stage=stage,
            world_size=world_size,
            precision=self.precision,
            writer="DeepSpeed" if self.version is None else f"DeepSpeed {self.version}",
            skipped_steps=self.skipped_steps,
            samples=fields.count_or_none(self.tree.get("global_samples")),
            config=self.source.plain(self.config) if type(self.config) is dict else {},
        )

    def require_readable(self, folder: str) -> None:
        if "module" not in self.tree or "dp_world_size" not in self.tree:
            raise fields.malformed(self.file, "module or dp_world_size")
        if self.release is not None and self.release < OLDEST_RELEASE:
            raise unsupported(folder, f"a DeepSpeed release before 0.6 ({self.version or 'of unknown version'})")

    def link(self, source: TorchFile, value: Any) -> Any:
        """Make a tensor of another file readable through `self.tensor`, under a storage key of its own."""
        if type(value) is not StoredTensor or source is self.source:
            return value
        storage = value.storage._replace(key=f"{source.file.path}/{value.storage.key}")
        self._linked[storage] = (source, value.storage)
        return value._replace(storage=storage)

    def origin(self, value: Any) -> tuple[TorchFile, Any]:
        if type(value) is not StoredTensor or value.storage not in self._linked:
            return self.source, value
        source, storage = self._linked[value.storage]
        return source, value._replace(storage=storage)

    def add_entries(self, entries: dict[str, Any], after: str = "") -> None:
        """Insert linked entries into the state dict, after the last name that starts with `after`.

        A value of None reserves the position for a parameter whose values are in the optimizer files.
        """
        items = list(self.module.items())
        at = next((at for at in range(len(items), 0, -1) if items[at - 1][0].startswith(after)), len(items))
        self.module = dict([*items[:at], *entries.items(), *items[at:]])
        self.__dict__.pop("tensors", None)

    def tensor(self, stored: StoredTensor) -> Tensor:
        source, stored = self.origin(stored)
        return source.tensor(stored)

    def record_checksums(self) -> None:
        for source in {self.source, *(source for source, _ in self._linked.values())}:
            source.record_checksums()

    def key(self, name: str) -> str:
        """A parameter's key in the state dict."""
        if name in self.module:
            return name
        return unwrapped(name) if unwrapped(name) in self.module or self.tree.get("module") is None else name

    def _by_key(self, entries: dict[str, T]) -> dict[str, T]:
        if entries.keys() <= self.module.keys():
            return entries
        keyed = {self.key(name): value for name, value in entries.items()}
        if len(keyed) < len(entries):  # dropping one would shift the offsets of all later parameters
            raise unsupported(str(self.file), "two parameters with one name in the state dict")
        return keyed
