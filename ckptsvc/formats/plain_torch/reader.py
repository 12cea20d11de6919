"""One torch.save file, or Hugging Face's numbered shards of one, as a catalog."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from ...catalog import Catalog, Parameter, Training
from ...catalog.boxes import Shape
from ...errors import NotFound
from ...storage import File, Listing, Store, damaged
from ...wording import some
from ..dcp.metadata import Path
from ..dcp.reader import CatalogReader
from ..errors import empty_placeholders_warning, missing_files
from ..run_files import read_weight_map
from ..torchfile import Opaque, StoredTensor, TorchFile, TorchFiles, fields
from ..torchfile.positions import UnknownOrder, may_be_trained
from ..torchfile.values import is_count, is_unreadable_tensor
from . import names
from .tree import LIKE_THE_WEIGHT, SavedTree, TorchOptimizer, is_optimizer, leaves, overwritten_state

_STEP_KEYS = ("global_step", "iter_num", "iteration")
_SETTINGS_KEYS = ("model_args", "hyper_parameters")  # nanoGPT's and Lightning's
_DEEPEST_OPTIMIZER = 4


def read_catalog(store: Store, path: str, key: str | None) -> Catalog:
    """The path of a numbered shard or of an index means the complete set of shards."""
    folder, name = (path, "") if store.is_folder(path) else os.path.split(path)
    if not name and not names.hugging_face_stem(listing := store.listing(folder)):
        if len(saves := names.saves(listing)) != 1:
            raise NotFound(f"{folder} holds {some(saves) or 'no files'}. Give one file.", "ambiguous_source")
        return read_catalog(store, listing.child(saves[0]), key)
    with store.reader() as reader:
        opener = TorchFiles(reader)
        if name and (not (match := names.HUGGING_FACE.fullmatch(name)) or name == f"{match['stem']}.bin"):
            return _catalog(path, [opener.open(store.file(path))], key)
        listing = store.listing(folder)
        stem = str(names.stem_of(name) or names.hugging_face_stem(listing))
        if not name and f"{stem}.bin" in listing.files:
            return _catalog(folder, [opener.open(store.file(listing.child(f"{stem}.bin")))], key)
        shards, index = _open_shards(store, opener, listing, stem)
        catalog = _catalog(folder, shards, key)
        return replace(catalog, files=(*catalog.files, *index))


def _open_shards(store: Store, opener: TorchFiles, listing: Listing, stem: str) -> tuple[list[TorchFile], list[File]]:
    """The shards in their order, and the index if there is one."""
    index_name = stem + names.INDEX_SUFFIX
    index = [store.file(listing.child(index_name))] if index_name in listing.files else []
    matches = filter(None, map(names.HUGGING_FACE.fullmatch, listing.files))
    counts = {match["count"] for match in matches if match["stem"] == stem and match["count"]}
    if index:
        promised = read_weight_map(index[0], opener.reader, ".bin")
    elif len(counts) == 1 and int(count := counts.pop()):
        promised = {f"{stem}-{number + 1:05d}-of-{count}.bin": [] for number in range(int(count))}
    else:
        raise damaged(listing.child(index_name), "is missing, and the shards are not one set", "shard_missing")
    if absent := [(name, None) for name in promised if name not in listing.files]:
        raise missing_files(listing.path, absent)
    shards, seen = [], set[Any]()
    for name, tensors in promised.items():
        shards.append(source := opener.open(store.file(listing.child(name))))
        held = fields.expect(source.root, dict, source.file, "the state dict")
        if lacking := [tensor for tensor in tensors if tensor not in held]:
            raise damaged(source.file, f"lacks {some(lacking, 3)}, which {index_name} places in it", "shard_mismatch")
        if repeated := [tensor for tensor in held if tensor in seen]:
            raise damaged(source.file, f"repeats {some(repeated, 3)} from another shard", "shard_mismatch")
        seen.update(held)
    return shards, index


def _catalog(path: str, sources: list[TorchFile], key: str | None) -> Catalog:
    first = sources[0]
    if type(first.root) is Opaque and not is_unreadable_tensor(first.root):
        raise NotFound(
            f"{first.file} holds the object {first.plain(first.root)}, and no state dict. Load it where its class can "
            "be imported, and save its state_dict().",
            "checkpoint_not_found",
        )
    if type(first.root) not in (dict, list, tuple) or not any(path for path, _ in leaves(first.root, first.file)):
        raise NotFound(f"{first.file} holds no state dict. Give the file that has the weights.", "checkpoint_not_found")
    naming = _Naming(first)
    trees = [SavedTree(first, naming.with_names(first.root)), *(SavedTree(s, s.root) for s in sources[1:])]
    step = next(filter(is_count, (fields.lookup(first.root, name) for name in _STEP_KEYS)), None)
    catalog = CatalogReader(path, trees, key).catalog(step)
    settings = next((s for name in _SETTINGS_KEYS if type(s := fields.lookup(first.root, name)) is dict), {})
    writer = "Lightning" if fields.lookup(first.root, "pytorch-lightning_version") else "torch.save"
    empty = [name for name, parameter in catalog.parameters.items() if parameter.weight.shape == (0,)]
    return replace(
        catalog,
        format="torch",
        parameters=_tied(catalog),
        training=Training(
            catalog.training.step,
            precision=catalog.training.precision,
            writer=writer,
            model_settings=first.plain(settings),
        ),
        optimizer_problem=naming.problem or catalog.optimizer_problem or overwritten_state(catalog.parameters),
        warnings=(*catalog.warnings, *([empty_placeholders_warning(empty)] if empty else [])),
    )


def _tied(catalog: Catalog) -> dict[str, Parameter]:
    """Names of the same view of one storage are one parameter: the one with optimizer state, or else the first."""
    ordered = sorted(catalog.parameters.values(), key=lambda parameter: parameter.group is not None)
    untrained = [parameter for parameter in ordered if parameter.group is None]
    owners = {parameter.weight: parameter for parameter in (*reversed(untrained), *ordered[len(untrained) :])}
    return {
        name: owners[parameter.weight] if parameter.weight.numel and parameter.group is None else parameter
        for name, parameter in catalog.parameters.items()
    }


class _Naming:
    """Names the states of the optimizers in a file. A state dict has the order of `named_parameters()`."""

    def __init__(self, source: TorchFile) -> None:
        self._source = source
        self.problem: str | None = None

    def with_names(self, value: Any, depth: int = 0) -> Any:
        if is_optimizer(value):
            optimizer = TorchOptimizer(value, self._source.file)
            found = optimizer.own_names or self._infer(optimizer)
            return optimizer.by_name(found) if found else None
        if depth < _DEEPEST_OPTIMIZER and type(value) is dict:
            return {key: self.with_names(item, depth + 1) for key, item in value.items()}
        if depth < _DEEPEST_OPTIMIZER and type(value) in (list, tuple):
            return [self.with_names(item, depth + 1) for item in value]
        return value

    def _infer(self, optimizer: TorchOptimizer) -> list[list[str | None]] | None:
        """Dicts with the same names, such as a model and its EMA, give one answer. Its owner is decided later."""
        answers, problem = [], "it was saved by position, and no state dict in the file has parameters for it"
        for weights in sorted(self._state_dicts(), key=len):
            try:
                if any(map(any, found := optimizer.names_among(weights))):
                    answers.append(found)
            except UnknownOrder as error:
                problem = str(error)
        if answers and all(answer == answers[0] for answer in answers):
            return answers[0]
        if any(map(any, optimizer.shapes)) or answers:
            self.problem = "it was saved by position, and fits several state dicts" if answers else problem
        return None

    def _state_dicts(self) -> list[dict[str, Shape]]:
        """The parameters of each dict, without the second names of tied weights."""
        held: dict[Path, dict[StoredTensor, str]] = {}
        for path, value in leaves(self._source.root, self._source.file):
            name = path[-1]
            is_optimizer_state = path[-3:-2] == ("state",) and name in ("step", *LIKE_THE_WEIGHT)
            is_weight = type(value) is StoredTensor and type(name) is str and may_be_trained(name, value.dtype)
            if is_weight and not is_optimizer_state:
                held.setdefault(path[:-1], {}).setdefault(value, str(name))
        return [{name: stored.shape for stored, name in tensors.items()} for tensors in held.values()]
