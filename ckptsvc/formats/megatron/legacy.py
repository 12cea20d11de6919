"""The legacy `torch` format: a folder for each model-parallel rank, with its own shards under local names."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ... import limits
from ...catalog import Catalog, DType, Parameter, Tensor
from ...errors import CkptsvcError, DamagedCheckpoint
from ...reading import TensorReader
from ...reading.samples import sample, samples_equal
from ...storage import Listing, Store
from ..errors import UNREADABLE_TENSOR, missing_files, unsupported, wrong_file
from ..torchfile import StoredTensor, TorchFile, TorchFiles, fields
from ..torchfile.optimizer_state import read_state_dict
from ..torchfile.positions import Signature, match_states
from ..torchfile.values import is_unreadable_tensor
from . import LEGACY_FILES, RANK_FOLDER
from .optimizer import (
    BucketReader,
    Groups,
    States,
    Unproved,
    gathered_buffers,
    optimizer_problem,
    stored_parameter,
    unproved_warning,
)
from .settings import Settings, from_args
from .structure import EMBEDDING, EXPERT, LAYER, OUTPUT_LAYER, is_expert, join_shards, split_dim

_MODEL_FILE, _OPTIMIZER_FILE = LEGACY_FILES
_GROUPED_EXPERT = re.compile(r"(?P<before>.*\.experts\.)(?P<own>linear_fc[12]\.(weight|bias))(?P<number>[0-9]+)")
_REPLICATED = re.compile(r"norm|\.router\.|position_embeddings|\.bias$|gate_weight$")
_SAME_ON_ALL_RANKS = ("seed", "world_size", "consumed_train_samples", "num_layers", "hidden_size", "save")


class _Place(NamedTuple):
    pp: int
    ep: int
    tp: int

    def folder(self, settings: Settings) -> str:
        return f"mp_rank_{self.tp:02d}" + f"_{self.pp:03d}" * (settings.pp > 1) + f"_{self.ep:03d}" * (settings.ep > 1)


class _Rank:
    """One model-parallel rank's model file, and its weights under global names."""

    def __init__(self, place: _Place, source: TorchFile) -> None:
        self.place, self.source = place, source
        self.tree = fields.expect(source.root, dict, source.file, "the top-level dict")
        self.weights: dict[str, Tensor] = {}

    @property
    def chunks(self) -> list[dict[Any, Any]]:
        """The state dict of each virtual pipeline stage."""
        numbered = itertools.takewhile(self.tree.__contains__, (f"model{n}" for n in itertools.count()))
        return [fields.expect(self.tree.get(key), dict, self.source.file, key) for key in list(numbered) or ["model"]]


def read_legacy(store: Store, listings: Sequence[Listing]) -> Catalog:
    with store.reader() as reader:
        return _CatalogReader(store, TorchFiles(reader), listings).catalog()


def damaged_files(store: Store, step: Listing) -> Iterator[DamagedCheckpoint]:
    with store.reader() as reader:
        for path in _files_by_name(store, [step]).values():
            try:
                TorchFiles(reader).open(store.file(path))
            except DamagedCheckpoint as error:
                yield error
            except CkptsvcError:
                continue


def _files_by_name(store: Store, listings: Sequence[Listing]) -> dict[str, str]:
    """The path of each file, by its name relative to the step."""
    folders = (
        store.listing(step.child(n)) for step in reversed(listings) for n in step.folders if RANK_FOLDER.fullmatch(n)
    )
    return {f"{os.path.basename(f.path)}/{n}": f.child(n) for f in folders for n in f.files if n in LEGACY_FILES}


class _CatalogReader:
    def __init__(self, store: Store, opener: TorchFiles, listings: Sequence[Listing]) -> None:
        self._store, self._opener, self._path = store, opener, listings[0].path
        self._reader = TensorReader(opener.reader)
        self._paths = _files_by_name(store, listings)
        self._sources: dict[str, TorchFile] = {}
        self._missing: dict[str, str] = {}
        if not (first := min((name for name in self._paths if name.endswith(_MODEL_FILE)), default=None)):
            raise missing_files(
                self._path, [(f"{min(filter(RANK_FOLDER.fullmatch, listings[0].folders))}/{_MODEL_FILE}", None)]
            )
        source = opener.open(store.file(self._paths[first]))
        self._settings = settings = from_args(fields.lookup(source.root, "args"), source.plain)
        if not settings.values:
            raise fields.malformed(source.file, "args")
        if settings.tp * settings.pp * settings.ep > limits.RANKS:
            raise limits.exceeded(source.file, "ranks", limits.RANKS)
        if settings.values.get("num_experts") and settings.expert_tp != settings.tp:
            raise unsupported(self._path, "Megatron's legacy format and a separate tensor-parallel size for experts")
        self._groups = Groups(settings)
        self._places = [
            _Place(*place) for place in itertools.product(*map(range, (settings.pp, settings.ep, settings.tp)))
        ]
        self._require(_MODEL_FILE)
        self._ranks = [_Rank(place, self._open(place, _MODEL_FILE)) for place in self._places]
        self._require_one_save()
        self._name_weights()

    def catalog(self) -> Catalog:
        warnings, problem = [], None
        try:
            trained = {rank.place: self._read_optimizer(rank) for rank in self._ranks}
        except Unproved as cause:
            trained, warnings, problem = {}, [unproved_warning(cause)], f"it {cause}"
        has_optimizer = any(trained.values())
        shards: dict[str, dict[int, tuple[_Rank, Parameter]]] = {}
        for rank in self._ranks:  # the first pipeline stage and expert-parallel rank that has a parameter gives it
            for name, weight in rank.weights.items():
                shard = trained.get(rank.place, {}).get(name) or stored_parameter(name, weight, has_optimizer)
                first, held = shards.setdefault(name, {}).setdefault(rank.place.tp, (rank, shard))
                if first is not rank:
                    self._require_equal(name, [(first, held), (rank, shard)])
        joined = {name: self._join(name, list(by_tp.values())) for name, by_tp in shards.items()}
        parameters = dict(sorted(joined.items(), key=lambda item: _position(item[0])))
        for source in self._sources.values():
            source.record_checksums()
        return Catalog(
            format="megatron",
            path=self._path,
            files=tuple(source.file for source in self._sources.values()),
            parameters=parameters,
            groups=self._groups.finish(parameters) if has_optimizer else (),
            training=self._settings.training(self._ranks[0].tree.get("iteration"), len(self._ranks)),
            checksums=self._opener.checksums,
            missing=self._missing,
            optimizer_problem=problem or optimizer_problem(parameters),
            warnings=tuple(warnings),
        )

    def _require(self, file_name: str) -> None:
        names = ((f"{place.folder(self._settings)}/{file_name}", rank) for rank, place in enumerate(self._places))
        if absent := [(name, rank) for name, rank in names if name not in self._paths]:
            raise missing_files(self._path, absent)

    def _open(self, place: _Place, file_name: str) -> TorchFile:
        name, settings = f"{place.folder(self._settings)}/{file_name}", self._settings
        rank = (place.pp * settings.ep + place.ep) * settings.tp + place.tp
        self._sources[name] = self._opener.open(self._store.file(self._paths[name], rank))
        return self._sources[name]

    def _require_one_save(self) -> None:
        first, settings = self._ranks[0], self._settings
        for rank in self._ranks:
            own = from_args(rank.tree.get("args"), rank.source.plain).values
            differing = [key for key in _SAME_ON_ALL_RANKS if own.get(key) != settings.values.get(key)]
            if rank.source.plain(rank.tree.get("iteration")) != first.source.plain(first.tree.get("iteration")):
                differing.insert(0, "iteration")
            if differing or len(rank.chunks) != len(first.chunks):
                raise self._mismatch(rank, first, f"its {(differing or ['number of virtual stages'])[0]} differs")
            writer, world_size = own.get("rank"), settings.count("world_size", 0)
            if type(writer) is int and world_size:
                stage = writer * settings.pp // world_size
                is_on_its_stage = stage == rank.place.pp or own.get("use_tp_pp_dp_mapping")
                if writer % settings.tp != rank.place.tp or not is_on_its_stage:
                    raise wrong_file(rank.source.file, f"was written by rank {writer}, whose folder is another")

    def _name_weights(self) -> None:
        """Layer numbers restart on each stage, and expert numbers on each expert-parallel rank."""
        settings, first_layer = self._settings, 0
        experts_per_rank = settings.count("num_experts") // settings.ep
        is_tied = not settings.values.get("untie_embeddings_and_output_weights")
        for chunk, stage in itertools.product(range(len(self._ranks[0].chunks)), range(settings.pp)):
            layers = set()
            for rank in (rank for rank in self._ranks if rank.place.pp == stage):
                if "language_model" in (state_dict := rank.chunks[chunk]):
                    raise unsupported(self._path, "Megatron-LM's model classes from before Megatron-core")
                for key, value in state_dict.items():
                    name = str(rank.source.plain(key))
                    if layer := LAYER.fullmatch(name):
                        layers.add(int(layer["number"]))
                        name = f"{layer['block']}{first_layer + int(layer['number'])}.{layer['own']}"
                    if expert := EXPERT.fullmatch(name) or _GROUPED_EXPERT.fullmatch(name):
                        number = rank.place.ep * experts_per_rank + int(expert["number"])
                        name = (
                            f"{expert['before'].removesuffix('local_experts.')}local_experts.{number}.{expert['own']}"
                        )
                    elif ".experts." in name and "_extra_state" not in name and settings.tp * settings.ep > 1:
                        raise unsupported(self._path, f"Megatron's legacy format and fused experts such as {name}")
                    if type(value) is StoredTensor and "_extra_state" not in name:
                        rank.weights[EMBEDDING if is_tied and name == OUTPUT_LAYER else name] = rank.source.tensor(
                            value
                        )
                    elif is_unreadable_tensor(value) and "_extra_state" not in name:
                        self._missing[name] = UNREADABLE_TENSOR
            first_layer += len(layers)
        if first_layer != settings.count("num_layers", first_layer):
            raise fields.malformed(self._ranks[0].source.file, f"num_layers, which is not the stages' {first_layer},")

    def _read_optimizer(self, rank: _Rank) -> dict[str, Parameter]:
        saved = rank.tree.get("optimizer")
        chain = [] if saved is None else saved if type(saved) is list else [saved]
        if chain and self._settings.values.get("use_distributed_optimizer"):
            return self._from_buckets(rank, chain)
        return {name: p for wrapper in chain for name, p in self._from_positions(rank, wrapper).items()}

    def _from_buckets(self, rank: _Rank, chain: Sequence[Any]) -> dict[str, Parameter]:
        if rank is self._ranks[0]:
            self._require(_OPTIMIZER_FILE)
        source = self._open(rank.place, _OPTIMIZER_FILE)
        for wrapper in chain:
            groups = fields.lookup(wrapper, "optimizer", "param_groups")
            for group in fields.list_of(groups, dict, rank.source.file, "param_groups"):
                self._groups.add(rank.source.plain(group))
        found: dict[str, States] = {}
        trees = source.root if type(source.root) is list else [source.root]
        for at, tree in enumerate(trees):  # with expert parallelism, the second optimizer is the experts'
            weights = {n: w for n, w in rank.weights.items() if len(trees) == 1 or is_expert(n) == (at > 0)}
            buckets = BucketReader(weights, True, self._reader)
            try:
                for buffer in gathered_buffers(source, tree) if tree is not None else ():
                    buckets.read(buffer, are_joined=True)
            except Unproved:
                if not buckets.found and self._reads_as_float(source, tree):
                    problem = (
                        f"is from another step or run than {rank.source.file}: its master weights are not the model's"
                    )
                    raise wrong_file(source.file, problem) from None
                raise
            found |= buckets.found
        return {name: self._groups.parameter(name, rank.weights[name], states) for name, states in found.items()}

    @staticmethod
    def _reads_as_float(source: TorchFile, tree: Any) -> bool:
        masters = [bucket.get("param") for buffer in gathered_buffers(source, tree) for bucket in buffer]
        return all(master and master.dtype is DType.F32 for master in masters)

    def _from_positions(self, rank: _Rank, wrapper: Any) -> dict[str, Parameter]:
        """Without the distributed optimizer: a torch optimizer's state dict, with masters if the run is 16-bit."""
        source, names = rank.source, [name for name, weight in rank.weights.items() if weight.dtype.is_float]
        state_dict = fields.lookup(wrapper, "optimizer") or wrapper
        groups, states = read_state_dict(source, state_dict, "optimizer")
        numbers = [self._groups.add(dict(group.hyperparameters)) for group in groups]
        nested = fields.list_of(fields.lookup(wrapper, "fp32_from_fp16_params") or [], list, source.file, "the masters")
        masters = [
            source.tensor(m) for group in nested for m in fields.list_of(group, StoredTensor, source.file, "a master")
        ]
        if (masters and len(masters) != len(states)) or any(state.unreadable for state in states):
            raise Unproved("is saved by position, and does not have one master weight and plain tensors for each")
        dtype = DType.F16 if self._settings.values.get("fp16") else DType.BF16

        def signature(tensor: Tensor) -> Signature:
            can_compare = masters and tensor.dtype in (dtype, DType.F32)
            return Signature(tensor.shape, sample(tensor, self._reader, dtype) if can_compare else None)

        by_group: list[list[Signature]] = [[] for _ in groups]
        for at, state in enumerate(states):
            shape = next((stored.shape for stored in state.tensors.values()), None)
            by_group[state.group].append(signature(masters[at]) if masters else Signature(shape))
        matches = [
            index for group in match_states(by_group, [signature(rank.weights[n]) for n in names]) for index in group
        ]
        trained = {}
        for at, (state, index) in enumerate(zip(states, matches, strict=True)):
            if index is None:
                raise Unproved("is saved by position, and order, shapes and values do not show whose each state is")
            tensors = {key: source.tensor(stored) for key, stored in state.tensors.items()}
            tensors |= {"param": masters[at]} if masters else {}
            parameter = self._groups.parameter(names[index], rank.weights[names[index]], tensors, numbers[state.group])
            trained[names[index]] = replace(parameter, scalars=state.scalars)
        return trained

    def _join(self, name: str, shards: Sequence[tuple[_Rank, Parameter]]) -> Parameter:
        first = shards[0][0]
        if len(shards) < self._settings.tp:
            lacking = next(r for r in self._ranks if r.place[:2] == first.place[:2] and name not in r.weights)
            raise self._mismatch(lacking, first, f"it lacks {name}")
        if split_dim(name) is None:
            self._require_equal(name, shards)
        try:
            return join_shards(name, [shard for _, shard in shards], self._settings)
        except ValueError as problem:
            raise self._mismatch(shards[-1][0], first, f"{name} cannot be joined, as {problem}") from None

    def _require_equal(self, name: str, copies: Sequence[tuple[_Rank, Parameter]]) -> None:
        first = copies[0][0]
        for rank, _ in copies[1:]:
            if not samples_equal([first.weights[name], rank.weights[name]], self._reader):
                if rank.place.tp != first.place.tp and not _REPLICATED.search(name):
                    raise unsupported(self._path, f"Megatron's legacy format and {name}, whose split is not known")
                raise self._mismatch(rank, first, f"its copy of {name} differs")

    @staticmethod
    def _mismatch(rank: _Rank, other: _Rank, evidence: str) -> DamagedCheckpoint:
        return wrong_file(rank.source.file, f"is from another step or run than {other.source.file}: {evidence}")


def _position(name: str) -> tuple[int, int]:
    """Virtual pipeline stages leave the layers out of order."""
    layer = LAYER.fullmatch(name)
    return (1, int(layer["number"])) if layer else (0 if name.startswith("embedding.") else 2, 0)
