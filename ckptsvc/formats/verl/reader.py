"""From the files of all ranks to a catalog."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ... import limits
from ...catalog import Catalog, DType, Group, Json, Parameter, Training
from ...documents import parse_object, plain
from ...errors import FilesAbsent, NotFound
from ...reading import TensorReader
from ...storage import File, Listing, Reader, Store
from ...wording import option, some
from ..base import ReadOptions
from ..errors import UNREADABLE_TENSOR, missing_files, wrong_file
from ..torchfile import TorchFiles, fields
from ..torchfile.distributed import LocalShards, local_shards, mesh_shape
from ..torchfile.positions import UnknownOrder
from ..torchfile.values import is_unreadable_tensor
from . import RANK_FILE
from .joining import Joiner, not_one_save, require_agreement
from .optimizer import Model, OptimizerStates

_PRECISIONS = {DType.F32: "fp32", DType.BF16: "bf16", DType.F16: "fp16"}
_STEP_FOLDER = re.compile(r"global_step_([0-9]{1,18})")
_LORA_SETTINGS = "lora_train_meta.json"
_LORA_LAYER = re.compile(r"(base_model\.model\.)?(?P<layer>.+)\.lora_(embedding_)?A\.")


def read_catalog(store: Store, listings: Sequence[Listing], options: ReadOptions) -> Catalog:
    path = listings[0].path
    model_files, optimizer_files, warnings = _rank_files(store, listings, options.allow_missing)
    with store.reader() as reader:
        opener, joiner = TorchFiles(reader), Joiner(TensorReader(reader))
        reader.expect(model_files)
        ranks = [_read_rank(opener, file) for file in model_files]
        require_agreement(model_files, [(*rank.tensors, *rank.unreadable) for rank in ranks], "their tensors' names")
        model = _join_model(path, model_files, ranks, joiner)
        groups: list[Group] = []
        parameters, problem = model.parameters, None
        reader.expect(optimizer_files)
        if options.weights_only and not _depends_on_optimizer(path, model):
            for file in optimizer_files:
                opener.require_complete(file)
        elif optimizer_files:
            try:
                parameters, groups = OptimizerStates(opener, optimizer_files, joiner).attach(model)
            except UnknownOrder as error:
                problem = str(error)
        lora_file = store.file(listings[0].child(_LORA_SETTINGS)) if _LORA_SETTINGS in listings[0].files else None
        adapter_config = _adapter_config(lora_file, reader, list(parameters)) if lora_file else None
    if joiner.differing_buffers:
        warnings.append(f"The ranks' copies of {some(joiner.differing_buffers, 4)} differ. Rank 0's are used.")
    dtypes = {p.weight.dtype for p in parameters.values() if p.weight.dtype.is_float and p.weight.shape[1:]}
    return Catalog(
        format="verl",
        path=path,
        files=(*model_files, *optimizer_files),
        parameters=parameters,
        groups=tuple(groups),
        training=Training(
            _step(path, parameters),
            world_size=len(model_files),
            precision=_PRECISIONS.get(dtypes.pop()) if len(dtypes) == 1 else None,
            writer="verl",
            mesh=_mesh(ranks),
        ),
        checksums=opener.checksums,
        missing=dict.fromkeys(ranks[0].unreadable, UNREADABLE_TENSOR),
        optimizer_problem=problem,
        warnings=tuple(warnings),
        consulted=(lora_file,) if lora_file else (),
        adapter_config=adapter_config,
    )


def _depends_on_optimizer(path: str, model: Model) -> bool:
    """Its files take three times as long to parse. They may tell ties, the step, and which weights are quantized."""
    weights = (parameter.weight for parameter in model.parameters.values())
    may_be_packed = any(weight.shape[1:] == (1,) for weight in weights)
    return bool(model.equal_to) or may_be_packed or _step(path, {}) is None


def _rank_files(
    store: Store, listings: Sequence[Listing], allow_missing: bool
) -> tuple[list[File], list[File], list[str]]:
    """The model files and the optimizer files by rank, and any warning. verl can be told to save no optimizer."""
    folder = listings[0].path
    paths = {name: listing.child(name) for listing in reversed(listings) for name in listing.files}
    found = list(filter(None, map(RANK_FILE.fullmatch, sorted(paths))))
    if not found:
        raise NotFound(f"{folder} no longer holds a checkpoint. Use another step.", "checkpoint_not_found")
    size = Counter(int(match["size"]) for match in found).most_common(1)[0][0]
    if size > limits.RANKS:
        raise limits.exceeded(folder, "ranks", limits.RANKS)
    if odd := next((match for match in found if int(match["size"]) != size or int(match["rank"]) >= size), None):
        raise wrong_file(store.file(paths[odd[0]], int(odd["rank"])), f"is not from this save on {size} ranks")

    def files(part: str) -> list[File]:
        names = [(f"{part}_world_size_{size}_rank_{rank}.pt", rank) for rank in range(size)]
        if absent := [(name, rank) for name, rank in names if name not in paths]:
            raise missing_files(folder, absent)
        return store.files([(paths[name], rank) for name, rank in names])

    models = files("model")
    try:
        return models, files("optim") if any(match["part"] == "optim" for match in found) else [], []
    except FilesAbsent as error:
        if allow_missing:
            return models, [], [f"The optimizer state is left out, because {error.file} is missing."]
        message = f"{error} For the weights alone, give {option('allow_missing', True)}."
        raise FilesAbsent(message, files=error.files) from None


@dataclass
class _Rank:
    tensors: dict[str, LocalShards]
    unreadable: list[str]


def _read_rank(opener: TorchFiles, file: File) -> _Rank:
    source, rank = opener.open(file), _Rank({}, [])
    state_dict = fields.expect(source.root, dict, file, "the state dict")
    if len(state_dict) > limits.TENSORS:
        raise limits.exceeded(file, "tensors", limits.TENSORS)
    for name, value in state_dict.items():
        if shards := local_shards(source, value, fields.expect(name, str, file, "a tensor's name")):
            rank.tensors[name] = shards
        elif is_unreadable_tensor(value):
            rank.unreadable.append(name)
    source.record_checksums()
    return rank


def _join_model(path: str, files: Sequence[File], ranks: Sequence[_Rank], joiner: Joiner) -> Model:
    if not ranks[0].tensors:
        raise NotFound(f"{path} holds no weights that can be read. Use another step.", "checkpoint_not_found")
    is_sharded = any(shards.is_distributed for shards in ranks[0].tensors.values())
    model = Model({}, {}, [])
    by_storage: dict[object, Parameter] = {}
    by_checksum: dict[object, str] = {}
    for name, first in ranks[0].tensors.items():
        if lacking := [file for file, rank in zip(files, ranks, strict=True) if name not in rank.tensors]:
            raise not_one_save(lacking[0], files[0], name)
        shards = [rank.tensors[name] for rank in ranks]
        weight = joiner.join(name, files, shards)
        pieces = [piece for rank in shards for piece in rank.pieces if piece.tensor.numel]
        is_buffer = not weight.dtype.is_float or (is_sharded and not first.is_distributed)
        parameter = Parameter(name, "buffer" if is_buffer else "unknown", weight)
        model.parameters[name] = by_storage.setdefault(tuple(piece.tensor for piece in pieces) or name, parameter)
        if model.parameters[name] is parameter and len(weight.shape) > 1 and pieces and all(p.crc for p in pieces):
            original = by_checksum.setdefault((weight.shape, *(piece.crc for piece in pieces)), name)
            if original != name:
                model.equal_to[name] = original
        if not model.shard_of_rank and first.mesh and any(p.dim is not None for p in first.mesh.placements):
            model.shard_of_rank.extend(map(_shard_coordinate, shards))
    if not is_sharded and joiner.differing_buffers:  # nothing says how such tensors would join
        name = joiner.differing_buffers[0]
        joiner.require_equal(name, files, [rank.tensors[name].pieces[0] for rank in ranks])
    return model


def _shard_coordinate(shards: LocalShards) -> tuple[int, ...]:
    assert shards.mesh is not None
    axes = zip(shards.mesh.coordinate, shards.mesh.placements, strict=True)
    return tuple(index for index, placement in axes if placement.dim is not None)


def _mesh(ranks: Sequence[_Rank]) -> dict[str, int]:
    for name, first in ranks[0].tensors.items():
        if first.mesh and len(first.mesh.names) == len(first.mesh.coordinate):
            sizes = mesh_shape([mesh for rank in ranks if (mesh := rank.tensors[name].mesh)])
            if math.prod(sizes) == len(ranks):
                return dict(zip(plain(first.mesh.names), sizes, strict=True))
    return {}


def _step(path: str, parameters: dict[str, Parameter]) -> int | None:
    """The folder's number counts rollouts, and the optimizer may take several steps in each."""
    if match := next(filter(None, map(_STEP_FOLDER.fullmatch, reversed(path.split(os.sep)[-2:]))), None):
        return int(match[1])
    return max((parameter.step for parameter in parameters.values() if parameter.step is not None), default=None)


def _adapter_config(file: File, reader: Reader, names: Sequence[str]) -> dict[str, Json] | None:
    """verl saves no adapter_config.json. It makes plain LoRA, and records the two settings that the names lack."""
    settings = plain(parse_object(reader.read_document(file), file))
    layers = dict.fromkeys(match["layer"] for match in map(_LORA_LAYER.match, names) if match)
    if not layers or not all(type(settings.get(key)) in (int, float) for key in ("r", "lora_alpha")):
        return None
    known = {key: settings[key] for key in ("r", "lora_alpha", "task_type") if key in settings}
    return {"peft_type": "LORA", **known, "target_modules": list(layers), "bias": "none"}
