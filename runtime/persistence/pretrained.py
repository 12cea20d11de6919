"""Hugging Face models: loading pretrained weights into a sharded model, and the config files to save with one."""

import json
import os
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from torch import Tensor, nn

from ckptsvc.catalog import Tensor as Stored
from ckptsvc.errors import CkptsvcError
from ckptsvc.formats.safetensors.reader import read_catalog
from ckptsvc.formats.torchfile import StoredTensor, TorchFiles
from ckptsvc.reading import ChecksumVerifier
from ckptsvc.storage import Store
from ckptsvc.wording import some

from ..errors import CheckpointError
from ..log import warn
from ..sharding.shard import shard_of
from .reading import TorchReader

_INDEX = ".index.json"
# In the order in which transformers prefers them, each with the pattern of its shards.
_MODEL_FILES = {"model.safetensors": "model-*.safetensors", "pytorch_model.bin": "pytorch_model-*.bin"}


def load_pretrained(model: nn.Module, path: str | os.PathLike[str], *, allow_missing: Iterable[str] = ()) -> None:
    """Load pretrained weights into `model`, before or after `initialize`. Call it on every rank.

    `path` is a folder that `save_pretrained` wrote, one file, or a model's name on the Hugging Face
    Hub. A tensor that the files lack or hold in another shape is an error, raised before anything
    changes, unless it matches one of the `allow_missing` patterns, such as "score.*" for a new head.
    """
    module = vars(model)["_sharded"].module if "_sharded" in vars(model) else model  # an engine, or a model
    patterns = [allow_missing] if isinstance(allow_missing, str) else list(allow_missing)
    store = Store()
    plan: list[tuple[Tensor, Stored]] = []
    _on_every_rank(lambda: plan.extend(_plan(module, _list_tensors(store, path), patterns)), module)
    _on_every_rank(lambda: _load(store, plan), module)


def model_files(module: nn.Module) -> dict[str, bytes]:
    """The config files of the first Hugging Face model in `module`, which may be a script's own wrapper."""
    files = {}
    for part in module.modules():
        adapters = vars(part).get("peft_config")
        if isinstance(adapters, dict) and len(adapters) == 1:
            (adapter,) = adapters.values()
            files["adapter_config.json"] = _render(adapter.to_dict() | {"inference_mode": True})
        config: Any = vars(part).get("config")
        if hasattr(type(part), "save_pretrained") and hasattr(config, "to_json_string"):
            settings = json.loads(config.to_json_string())
            files["config.json"] = _render(settings | {"architectures": [type(part).__name__]})
            generation: Any = vars(part).get("generation_config")
            if hasattr(generation, "to_json_string"):
                files["generation_config.json"] = generation.to_json_string().encode()
            break
    return files


def _render(settings: dict[str, Any]) -> bytes:
    def otherwise(value: Any) -> Any:
        return sorted(value) if isinstance(value, set) else str(value)

    return json.dumps(settings, indent=2, sort_keys=True, default=otherwise).encode() + b"\n"


def _plan(module: nn.Module, stored: dict[str, Stored], allow_missing: list[str]) -> list[tuple[Tensor, Stored]]:
    targets = {name: value for name, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    rename = _renamer(module, set(targets))
    by_name = {rename(key): entry for key, entry in stored.items()}
    aliases: dict[int, list[str]] = {}
    for name, tensor in targets.items():
        aliases.setdefault(id(tensor), []).append(name)
    plan, missing, wrong_shape = [], [], []
    for names in aliases.values():
        tensor = targets[names[0]]
        entry = next((by_name[name] for name in names if name in by_name), None)
        if entry is not None and entry.shape == tensor.shape:
            plan.append((tensor, entry))
        elif any(fnmatchcase(name, pattern) for name in names for pattern in allow_missing):
            continue
        elif entry is None:
            missing.append(names[0])
        else:
            wrong_shape.append(f"{names[0]} ({entry.shape} in the file, {tuple(tensor.shape)} in the model)")
    obsolete = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()  # such as GPT-2's causal masks
    unused = [name for name in by_name if name not in targets and not any(re.search(key, name) for key in obsolete)]
    if missing or wrong_shape:
        found = {"Missing": missing, "Different shape": wrong_shape, "In the files but not in the model": unused}
        raise CheckpointError(
            "The weights do not fit the model, and nothing was loaded. "
            + "".join(f"{kind}: {some(names)}. " for kind, names in found.items() if names)
            + "Name new layers in allow_missing. If transformers converts this model's tensors while loading, "
            "call from_pretrained under zero.Init instead."
        )
    if unused:
        warn(f"These stored tensors are not in the model and were left out: {some(unused)}.")
    return plan


def _load(store: Store, plan: list[tuple[Tensor, Stored]]) -> None:
    with store.reader() as reader:
        tensors = TorchReader(reader, ChecksumVerifier({}))
        for tensor, stored in plan:
            shard = shard_of(tensor)
            if shard is not None and shard.partitioned and not shard.unsharded:
                tensors.read_fragment(stored, shard.split, shard.master or shard.weight, shard.assign_fragment)
            else:
                (tensor.detach().copy_ if shard is None else shard.assign)(tensors.full(stored))


def _on_every_rank(action: Callable[[], None], module: nn.Module) -> None:
    """Run `action`, and if it fails on any rank that shares the model, raise on all of them."""
    shard = next(filter(None, map(shard_of, module.parameters())), None)
    failure = None
    try:
        action()
    except (OSError, CkptsvcError, CheckpointError) as error:
        failure = error
    failures = shard.dp_group.sum([failure is not None])[0] if shard is not None else 0
    if failure is not None:
        raise CheckpointError(str(failure)) from failure.__cause__
    if failures:
        raise CheckpointError("Another rank could not load the pretrained weights. See its error.")


def _renamer(module: nn.Module, names: set[str]) -> Callable[[str], str]:
    """From a stored key to the model's name for it, by the rules that `from_pretrained` follows."""
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    renamings = _transformers_renamings(module)

    def rename(key: str) -> str:
        renamed = key
        for renaming in renamings:
            renamed = renaming.rename_source_key(renamed)[0]
        candidates = (renamed, prefix + renamed, renamed.removeprefix(prefix), key)
        return next((candidate for candidate in candidates if candidate in names), key)

    return rename


def _transformers_renamings(module: Any) -> list[Any]:
    if not hasattr(module, "base_model_prefix"):
        return []
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming
    except ImportError:  # before version 5, stored keys are the model's names
        return []
    rules = get_model_conversion_mapping(module)
    # A conversion that keeps name and shape, such as a transpose, would otherwise load wrong values unnoticed.
    conversions = [rule for rule in rules if not isinstance(rule, WeightRenaming)]
    for rule, name in product(conversions, module.state_dict(keep_vars=True)):
        renamed, matched_pattern = rule.rename_source_key(name)
        if matched_pattern is not None and renamed == name:
            raise CheckpointError(f"transformers converts {name} as it loads. Call from_pretrained under zero.Init.")
    return [rule for rule in rules if isinstance(rule, WeightRenaming)]


def _list_tensors(store: Store, source: str | os.PathLike[str]) -> dict[str, Stored]:
    path = _locate(source)
    if path.removesuffix(_INDEX).endswith(".safetensors"):
        return {name: parameter.weight for name, parameter in read_catalog(store, path).parameters.items()}
    tensors: dict[str, Stored] = {}
    with store.reader() as reader:
        for shard in _shards_named_by(path) if path.endswith(_INDEX) else [path]:
            file = TorchFiles(reader).open(store.file(shard))
            entries = file.root.items() if type(file.root) is dict else ()
            found = {str(name): file.tensor(value) for name, value in entries if type(value) is StoredTensor}
            if not found:
                raise CheckpointError(f"{shard} is not a state dict. Give a file of torch.save(model.state_dict()).")
            tensors |= found
    return tensors


def _locate(source: str | os.PathLike[str]) -> str:
    """The model's one file, or the index of its shards."""
    path = os.path.abspath(os.path.expanduser(source))
    if os.path.isfile(path):
        return path
    found = _model_file_in(path) if os.path.isdir(path) else _download(source)
    if found is None:
        raise CheckpointError(
            f"{source} holds neither {' nor '.join(_MODEL_FILES)}, nor an index of their shards. Give the file itself, "
            "or use engine.load_checkpoint for a checkpoint."
        )
    return found


def _model_file_in(folder: str) -> str | None:
    paths = (os.path.join(folder, name + suffix) for name in _MODEL_FILES for suffix in ("", _INDEX))
    return next(filter(os.path.isfile, paths), None)


def _download(name: str | os.PathLike[str]) -> str | None:
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"{name} does not exist. Give a model's folder, file, or name on the Hub.")
    try:
        from huggingface_hub import snapshot_download

        for file, shards in _MODEL_FILES.items():
            if found := _model_file_in(snapshot_download(name, allow_patterns=[file, file + _INDEX, shards])):
                return found
    except (ImportError, OSError, ValueError) as error:
        raise CheckpointError(f"{name} is no file or folder, and cannot be fetched from the Hub: {error}") from error
    return None


def _shards_named_by(index: str) -> list[str]:
    with open(index, "rb") as file:
        try:
            return sorted({os.path.join(os.path.dirname(index), n) for n in json.load(file)["weight_map"].values()})
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CheckpointError(f"{index} has no weight_map that names files. Fetch it again.") from None
