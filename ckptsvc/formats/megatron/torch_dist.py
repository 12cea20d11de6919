"""The `torch_dist` format: a PyTorch DCP folder whose tensors are global, with the layers and experts stacked."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ... import limits
from ...catalog import Catalog, DType, Parameter, Tensor, views
from ...documents import parse_object
from ...reading import TensorReader
from ...storage import File, Listing, Reader, Store, damaged
from ..dcp.entries import CheckpointFolder
from ..errors import UNREADABLE_TENSOR, missing_files, unsupported, wrong_file
from ..torchfile import TorchFile, TorchFiles, fields
from . import settings as run_settings
from .foreign_files import Comparison, compare, foreign_files
from .optimizer import (
    MASTER_KEYS,
    BucketReader,
    Groups,
    States,
    Unproved,
    gathered_buffers,
    optimizer_problem,
    stored_parameter,
    unproved_warning,
)
from .samples import rounds_to
from .structure import (
    EMBEDDING,
    EXPERT,
    OUTPUT_LAYER,
    in_registration_order,
    is_expert,
    join_shards,
    local_shard,
    tp_degree,
)

_COMMON_FILE, _COMMON_ITEM = "common.pt", "common_state/shard_0_1"
_NOT_A_WEIGHT = re.compile(r"(chained_[0-9]+\.)?optimizer\.|.*_extra_state|rng_state|rerun_state_machine")
_NAMED_STATE = re.compile(r"(chained_[0-9]+\.)?optimizer\.state\.(?P<state>\w+)\.(?P<key>.+)")
_OF_A_RANK = re.compile(
    r"(?P<chain>(chained_[0-9]+\.)?)optimizer\.distributed\.dp_group_idx_(?P<rank>[0-9]{1,6})\.(?P<own>.+)"
)
_BUCKET = re.compile(r"(?P<buffer>gbuf_idx_[0-9]+\.dtype_.+)\.bucket_idx_(?P<number>[0-9]{1,6})\.(?P<state>\w+)")
_STACKED_LAYERS = re.compile(r"(?P<before>(.*\.)?(de|en)coder\.layers\.)(?![0-9]+\.)(?P<after>.+)")
_EXPERTS = re.compile(r"(?P<before>.*\.experts\.)experts\.((?P<number>[0-9]+)\.)?(?P<after>.+)")
_SEPARATE_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
_FUSED_NORM = re.compile(rf"(?<=[0-9]\.)({'|'.join(map(re.escape, _SEPARATE_NORMS))})")


def read_torch_dist(store: Store, path: str, listings: Sequence[Listing], describe_only: bool) -> Catalog | None:
    """None for a DCP folder of another trainer, which only happens to have a file with one of Megatron's names."""
    with store.reader() as reader:
        backend = _backend(store, reader, listings[0])
        if backend not in (None, "torch_dist"):
            raise unsupported(path, f"Megatron's {backend!r} backend")
        folder = CheckpointFolder(store, reader, listings, describe_only)
        if backend is None and not any("/shard_" in name for name in folder.entries):
            return None
        return _CatalogReader(store, reader, path, listings, folder).catalog()


def _backend(store: Store, reader: Reader, listing: Listing) -> object:
    if "metadata.json" not in listing.files:
        return None
    file = store.file(listing.child("metadata.json"))
    text = reader.read_document(file) if file.size else b""
    return parse_object(text, file).get("sharded_backend") if b"sharded_backend" in text else None


class _CatalogReader:
    def __init__(
        self, store: Store, reader: Reader, path: str, listings: Sequence[Listing], folder: CheckpointFolder
    ) -> None:
        self._path, self._folder, self._reader = path, folder, TensorReader(reader)
        self._files: tuple[File, ...] = ()
        self._common_source, self._common = self._read_common(store, reader, listings)
        self._consulted: tuple[File, ...] = ()
        self._settings = run_settings.from_args(self._common.get("args"), self._common_source.plain)
        if not self._settings.values:
            configs = [os.path.join(path, "run_config.yaml"), os.path.join(path, "context", "model.yaml")]
            self._settings, self._consulted = run_settings.from_yaml(store, configs)
        self._groups = Groups(self._settings)
        self._missing: dict[str, str] = {}
        self._checks: list[Callable[[], Iterable[Comparison]]] = []  # run only if the masters cannot be proved
        keys = (key for key, entry in folder.entries.items() if entry.shape is not None)
        weights = self._unstack({key: self._tensor(key) for key in keys if not _NOT_A_WEIGHT.match(key)})
        self._order, self._order_is_known = in_registration_order(weights, self._settings)
        self._weights = {name: weights[name] for name in self._order}

    def catalog(self) -> Catalog:
        warnings, problem = [], None
        try:
            trained = self._read_optimizer()
        except Unproved as cause:
            self._require_one_save()
            trained, warnings, problem = {}, [unproved_warning(cause)], f"it {cause}"
        parameters = {
            name: trained.get(name) or stored_parameter(name, weight, bool(trained))
            for name, weight in self._weights.items()
        }
        ranks = [file.rank for file in self._folder.files if file.rank is not None]
        return Catalog(
            format="megatron",
            path=self._path,
            files=(*self._folder.files, *self._files),
            parameters=parameters,
            groups=self._groups.finish(parameters) if trained else (),
            training=self._settings.training(self._step(), max(ranks, default=0) + 1),
            checksums=self._folder.checksums,
            missing=self._missing,
            optimizer_problem=problem or optimizer_problem(parameters),
            warnings=tuple(warnings),
            consulted=self._consulted,
            not_checked=self._folder.not_checked,
        )

    def _require_one_save(self, or_else: Sequence[File] = ()) -> None:
        files = foreign_files(comparison for check in self._checks for comparison in check())
        if files := files or list(dict.fromkeys(or_else)):
            others = "".join(f" or {file.name}" for file in files[1:4])
            raise wrong_file(
                files[0], f"{others} is from another step or run: weights and master weights differ".strip()
            )

    def _read_common(self, store: Store, reader: Reader, listings: Sequence[Listing]) -> tuple[TorchFile, Any]:
        if _COMMON_ITEM in self._folder.entries:
            source, tree = self._item(_COMMON_ITEM)
        elif holder := next((listing for listing in listings if _COMMON_FILE in listing.files), None):
            self._files = (store.file(holder.child(_COMMON_FILE)),)
            source = TorchFiles(reader).open(self._files[0])
            tree = source.root
        else:
            raise missing_files(listings[0].path, [(_COMMON_FILE, None)])
        return source, fields.expect(tree, dict, source.file, "the common state")

    def _step(self) -> Any:
        """Megatron-Bridge and NeMo keep their counters elsewhere, and name the folder after them."""
        if named := re.search(r"(?:iter_|step=)([0-9]{1,15})", os.path.basename(self._path)):
            saved = self._common.get("iteration", int(named[1]))
            return self._common.get("global_step", saved)
        return self._common.get("iteration", self._common.get("global_step"))

    def _item(self, key: str) -> tuple[TorchFile, Any]:
        """Megatron wraps each value that is not a tensor in a list of one."""
        source = self._folder.open_value(self._folder.entries[key])
        return source, source.root[0] if type(source.root) is list and len(source.root) == 1 else source.root

    def _tensor(self, key: str) -> Tensor | None:
        return self._folder.tensor(self._folder.entries[key])

    def _unstack(self, by_key: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
        """One tensor for each layer and expert, under the live model's names."""
        tensors: dict[str, Tensor] = {}
        for key, stacked in by_key.items():
            if stacked is None:
                self._missing[key] = UNREADABLE_TENSOR
                continue
            for name, tensor in self._by_expert(self._by_layer(key.removeprefix("module."), stacked)):
                if self._settings.has_separate_norms:
                    name = _FUSED_NORM.sub(lambda match: _SEPARATE_NORMS[match[0]], name)
                if tensors.setdefault(name, tensor) is not tensor:
                    raise damaged(self._folder.files[0], f"is corrupt: it lists {name} twice")
                if len(tensors) > limits.TENSORS:
                    raise limits.exceeded(self._path, "tensors", limits.TENSORS)
        for name in [name for name in tensors if name.endswith("_w") and f"{name[:-2]}_v" in tensors]:
            halves = [tensors.pop(name), tensors.pop(f"{name[:-2]}_v")]  # the gate and the up projection
            try:
                tensors[name[:-2]] = views.concatenate(halves)
            except ValueError:
                raise damaged(self._folder.files[0], f"is corrupt: the halves of {name[:-2]} do not fit") from None
        return tensors

    def _by_layer(self, key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if match := _STACKED_LAYERS.fullmatch(key):
            yield from ((f"{match['before']}{n}.{match['after']}", t) for n, t in enumerate(self._unbind(key, tensor)))
        else:
            yield key, tensor

    def _by_expert(self, tensors: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in tensors:
            if not (match := _EXPERTS.fullmatch(key)):
                yield key, tensor
                continue
            experts = [(match["number"], tensor)] if match["number"] else enumerate(self._unbind(key, tensor))
            yield from ((f"{match['before']}local_experts.{n}.{match['after']}", t) for n, t in experts)

    def _unbind(self, key: str, tensor: Tensor) -> list[Tensor]:
        if not tensor.shape or tensor.shape[0] > limits.TENSORS:
            raise damaged(self._folder.files[0], f"is corrupt: {key} has no dimension of layers or experts")
        return views.unbind(tensor)

    def _read_optimizer(self) -> dict[str, Parameter]:
        named: dict[str, dict[str, Tensor | None]] = {}
        by_rank: dict[tuple[str, int], dict[str, str]] = {}
        for key, entry in self._folder.entries.items():
            if (match := _NAMED_STATE.fullmatch(key)) and entry.shape is not None and match["state"] != "step":
                named.setdefault(match["state"], {})[match["key"]] = self._tensor(key)
            elif match := _OF_A_RANK.fullmatch(key):
                by_rank.setdefault((match["chain"], int(match["rank"])), {})[match["own"]] = key
        if any(None in tensors.values() for tensors in named.values()):
            raise Unproved("has tensors that cannot be read")
        self._add_groups(self._common_source, self._common.get("optimizer"))
        return self._from_buckets(by_rank) if by_rank else self._from_named(named)

    def _add_groups(self, source: TorchFile, tree: Any, depth: int = 0) -> list[int]:
        """`param_groups` lies a few levels down, depending on the wrappers and on whether optimizers are chained."""
        if type(groups := fields.lookup(tree, "param_groups")) is list:
            step = source.plain(fields.lookup(tree, "state", "common_step"))
            return [self._groups.add(source.plain(group), step) for group in groups]
        inner = tree.values() if type(tree) is dict else tree if type(tree) is list else ()
        return [index for item in inner if depth < 3 for index in self._add_groups(source, item, depth + 1)]

    def _from_named(self, by_state: Mapping[str, Mapping[str, Tensor | None]]) -> dict[str, Parameter]:
        states: dict[str, States] = {}
        for state, by_key in by_state.items():
            for name, tensor in self._unstack(by_key).items():
                if name not in self._weights:
                    raise Unproved(f"is for {name}, which the model does not have")
                states.setdefault(name, {})[state] = _in_shape(tensor, self._weights[name].shape, name)
        pairs = [
            (held[key], self._weights[name]) for name, held in states.items() for key in MASTER_KEYS if key in held
        ]
        if differing := [pair for pair in pairs if not rounds_to(*pair, self._reader)]:
            if len(differing) < len(pairs) and differing[0][0].dtype is DType.F32:  # they have names, so no doubt
                self._checks += [partial(compare, *pair, self._reader) for pair in pairs]
                self._require_one_save(or_else=[f.file for tensor in differing[0] for f in tensor.fragments()])
            raise Unproved("has master weights that do not round to the stored weights")
        return {name: self._groups.parameter(name, self._weights[name], held) for name, held in states.items()}

    def _from_buckets(self, by_rank: Mapping[tuple[str, int], Mapping[str, str]]) -> dict[str, Parameter]:
        holds_experts = {}
        for owner, keys in by_rank.items():
            saved = (self._item(key) for own, key in keys.items() if own.startswith("optimizer/"))
            groups = [self._groups.hyperparameters[index] for item in saved for index in self._add_groups(*item)]
            holds_experts[owner] = any(group.get("is_expert_parallel") for group in groups)
        shards: dict[str, dict[int, Parameter]] = {}
        causes = []
        try:
            for (chain, rank), keys in by_rank.items():
                degree = self._settings.expert_tp if holds_experts[chain, rank] else self._settings.tp
                weights = self._local_weights(rank // degree, rank % degree, holds_experts[chain, rank])
                buckets = BucketReader(weights, self._order_is_known, self._reader)
                try:
                    self._read_buffers(buckets, keys)
                except Unproved as cause:
                    causes.append(cause)  # go on, so that all ranks' buckets can show a foreign file
                for name, states in buckets.found.items():
                    if name in self._weights:  # and not the last stage's copy of a tied embedding
                        shard = self._groups.parameter(name, weights[name], states)
                        if shards.setdefault(name, {}).setdefault(rank % degree, shard) is not shard:
                            raise Unproved(f"has two slices that round to {name}")
            if causes:
                raise causes[0]
            return {name: self._join(name, by_tp_rank) for name, by_tp_rank in shards.items()}
        except ValueError:
            raise Unproved("does not fit the run's tensor-parallel size") from None

    def _local_weights(self, outer_rank: int, tp_rank: int, of_experts: bool) -> dict[str, Tensor]:
        """The shards that a rank could hold, on any pipeline stage. Their values show which stage it is."""
        names = [name for name in self._order if is_expert(name) == of_experts or not self._groups.has_expert_groups]
        if of_experts:
            numbers = {name: int(match["number"]) for name in names if (match := EXPERT.fullmatch(name))}
            count, degree = max(numbers.values(), default=0) + 1, self._settings.ep
            names = [name for name, number in numbers.items() if number * degree // count == outer_rank % degree]
        weights = {name: local_shard(name, self._weights[name], tp_rank, self._settings) for name in names}
        if EMBEDDING in weights and self._settings.pp > 1 and outer_rank > 0:
            weights.setdefault(OUTPUT_LAYER, weights.pop(EMBEDDING))
        return weights

    def _read_buffers(self, reader: BucketReader, keys: Mapping[str, str]) -> None:
        buffers: dict[str, dict[int, States]] = {}
        for own, key in keys.items():
            if own.startswith("param_state/"):  # dp_zero_gather_scatter
                source, tree = self._item(key)
                for buckets in gathered_buffers(source, tree):
                    reader.read(buckets, are_joined=True)
                self._folder.record_checksums(source)
            elif (match := _BUCKET.fullmatch(own)) and match["state"] != "step":
                if (tensor := self._tensor(key)) is None:
                    raise Unproved("has buckets that cannot be read")
                buffers.setdefault(match["buffer"], {}).setdefault(int(match["number"]), {})[match["state"]] = tensor
        ordered = [[by_number[number] for number in sorted(by_number)] for by_number in buffers.values()]
        self._checks += [partial(reader.compare_by_position, buckets) for buckets in ordered]
        for buckets in ordered:
            reader.read(buckets)

    def _join(self, name: str, by_tp_rank: Mapping[int, Parameter]) -> Parameter:
        if sorted(by_tp_rank) != list(range(tp_degree(name, self._settings))):
            raise Unproved(f"has {name} on only some tensor-parallel ranks")
        return join_shards(name, [by_tp_rank[rank] for rank in sorted(by_tp_rank)], self._settings)


def _in_shape(state: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    """`fully_sharded_model_space` stores a grid of blocks, with each block flattened into a further dimension."""
    if state.shape == shape:
        return state
    grid = state.shape[:-1]
    if (
        len(grid) != len(shape)
        or state.numel != math.prod(shape)
        or any(n % (g or n + 1) for n, g in zip(shape, grid, strict=True))
    ):
        raise Unproved(f"has another shape than the weight {name}")
    block = tuple(size // count for size, count in zip(shape, grid, strict=True))

    def assemble(blocks: Tensor, dim: int) -> Tensor:
        if dim == len(grid):
            return views.reshape(blocks, block)
        return views.concatenate([assemble(part, dim + 1) for part in views.unbind(blocks)], dim)

    return assemble(state, 0)
