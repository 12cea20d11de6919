"""From a dict or a file to a `Config`: filter out the keys that have no field, then validate the rest."""

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from ckptsvc.errors import UsageError
from ckptsvc.settings_file import parse_settings

from ..errors import ConfigError
from ..log import warn
from . import deepspeed_keys
from .models import Block, Config

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]


def load_config(source: ConfigSource, before_initialize: bool = False) -> Config:
    """Check a config, and log a warning for each part of it that has no effect. `source` is left unchanged.

    `before_initialize` leaves out the warnings, which `initialize` will give, and the optimizer and the scheduler,
    whose "auto" values a trainer fills in only later.
    """
    if isinstance(source, Config):
        return source
    raw = _read_file(Path(source)) if isinstance(source, str | os.PathLike) else source
    if not isinstance(raw, Mapping):
        raise ConfigError(f"The config should be a dict, or a file with a JSON object, not a {type(raw).__name__}.")
    if before_initialize:
        raw = {key: value for key, value in raw.items() if key not in ("optimizer", "scheduler")}
    keys = _KeyFilter()
    settings = keys.filter(raw, Config, "")
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        keys.problems += [_describe(detail) for detail in error.errors()]
    if keys.problems:
        raise ConfigError("\n  ".join(["The config cannot be used:", *keys.problems]))
    for message in () if before_initialize else (*keys.warnings(), *_ignored_offload(config)):
        warn(message)
    return config


def _read_file(path: Path) -> Any:
    try:
        return parse_settings(path.expanduser().read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from error
    except UsageError as error:
        raise ConfigError(str(error)) from None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest name in `known`, or lists them all if none is close."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f"Did you mean {by_lower[close[0]]}?" if close else f"Choose from {', '.join(by_lower.values())}."


class _KeyFilter:
    """Walks a raw config. It keeps the keys that have a field, and collects errors and warnings for the others."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._deprecated: list[str] = []
        self._unknown: list[str] = []
        self._ignored: list[str] = []
        self._defaulted: list[str] = []

    def filter(self, raw: Mapping[str, Any], model: type[Block], prefix: str) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for key, value in raw.items():
            path = f"{prefix}{key}"
            if str(key).startswith(("_", "//", "#", "$")) or key == "comment":  # keys that are used as comments
                continue
            if not prefix and "." in path:  # TRL writes such keys, and they have no effect in DeepSpeed either
                self._note_unknown(path)
                continue
            name = deepspeed_keys.RENAMED.get(path) or deepspeed_keys.DEPRECATED_OFFLOAD.get(path) or key
            if name != key and name in raw:
                self.problems.append(f"{path} is an older form of {prefix}{name}, and both are set. Remove {key}.")
            elif name not in model.model_fields:
                self._check_unmodelled(path, value)
            elif value is not None and not self._is_auto(path, value):
                kept[name] = self._convert(path, value, _block_of(model, name), f"{prefix}{name}")
        return kept

    def warnings(self) -> Iterator[str]:
        yield from self._deprecated
        yield from self._unknown
        if self._ignored:
            yield f"These settings cannot change results here and are ignored: {', '.join(self._ignored)}."
        if self._defaulted:
            yield f'These settings are "auto" and get their defaults: {", ".join(self._defaulted)}.'

    def _convert(self, path: str, value: Any, block: type[Block] | None, new_path: str) -> Any:
        if path in deepspeed_keys.DEPRECATED_OFFLOAD:
            if not isinstance(value, bool):
                self.problems.append(f"{path} is {value!r}, but it should be true or false.")
            device = "cpu" if value else "none"
            self._deprecated.append(f'{path} is deprecated. Write {new_path}: {{"device": "{device}"}}.')
            return {"device": device}
        if path == "zero_optimization" and isinstance(value, bool):
            self._deprecated.append(f'{path}: true or false is deprecated. Write {{"stage": {int(value)}}}.')
            return {"stage": int(value)}
        if not isinstance(value, Mapping):
            is_offload = path.rpartition(".")[2].startswith("offload_")
            return {} if is_offload and str(value).lower() == "none" else value
        if block is None:
            return {key: item for key, item in value.items() if not self._is_auto(f"{path}.{key}", item)}
        if not value and path in ("optimizer", "scheduler"):
            return None
        return self.filter(value, block, f"{new_path}.")

    def _is_auto(self, path: str, value: Any) -> bool:
        if value is None and path in deepspeed_keys.NO_DEFAULT:
            self.problems.append(f"{path} is null. Give a number.")
        if not (isinstance(value, str) and value.strip().lower() == "auto"):
            return False
        if path in deepspeed_keys.NO_DEFAULT:
            self.problems.append(f'{path} is "auto", which only the Hugging Face Trainer fills in. Give a number.')
        self._defaulted.append(path)
        return True

    def _check_unmodelled(self, path: str, value: Any) -> None:
        if path in deepspeed_keys.REFUSED:
            harmless, hint = deepspeed_keys.REFUSED[path]
            if value not in (harmless, None, "auto") and (harmless is True or not _is_off(value)):
                self.problems.append(f"{path} is not implemented, and ignoring it would change results. {hint}.")
        elif path == "checkpoint" and isinstance(value, Mapping):
            self._check_checkpoint_block(value)
        elif path in deepspeed_keys.IGNORED:
            usual = deepspeed_keys.IGNORED[path]
            if value not in (usual, None, "auto") and (usual is True or not _is_off(value)):
                self._ignored.append(path)
        elif path == "tensor_parallel" and isinstance(value, Mapping):
            for key in ("autotp_size", "tp_size"):
                self._check_unmodelled(f"{path}.{key}", value.get(key))
        elif path.rpartition(".")[0] in deepspeed_keys.UNCHECKED_BLOCKS:
            self._note_unknown(path)
        else:
            self.problems.append(f"{path} is not a known setting. {_likely_fix(path)}")

    def _note_unknown(self, path: str) -> None:
        self._unknown.append(f"{path} is not a known setting, and is ignored as DeepSpeed does. {_likely_fix(path)}")

    def _check_checkpoint_block(self, block: Mapping[str, Any]) -> None:
        """The Trainer always adds this block. Its other keys choose among DeepSpeed's ways to save and load."""
        several_machines = os.environ.get("LOCAL_WORLD_SIZE") not in (None, os.environ.get("WORLD_SIZE"))
        if block.get("use_node_local_storage") is True and several_machines:
            self.problems.append(
                "checkpoint.use_node_local_storage is not implemented: saving needs a folder that all machines share. "
                "Use one, and remove this key or the Trainer's save_on_each_node."
            )
        self._ignored += [f"checkpoint.{key}" for key, value in block.items() if not _is_off(value)]


def _is_off(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return not value
    if "enabled" in value:
        return not value["enabled"]
    return all(isinstance(item, Mapping) and _is_off(item) for item in value.values())


def _block_of(model: type[Block], name: str) -> type[Block] | None:
    annotation = model.model_fields[name].annotation
    for option in get_args(annotation) or (annotation,):
        if option in Block.__subclasses__():
            return option  # type: ignore[no-any-return]
    return None


def _paths(model: type[Block], prefix: str = "") -> Iterator[str]:
    for name in model.model_fields:
        yield prefix + name
        if block := _block_of(model, name):
            yield from _paths(block, f"{prefix}{name}.")


def _likely_fix(path: str) -> str:
    block, _, key = path.rpartition(".")
    known = [*_paths(Config), *deepspeed_keys.DEPRECATED_OFFLOAD, *deepspeed_keys.IGNORED, *deepspeed_keys.REFUSED]
    if path in known:
        return "Write it as nested blocks, not as one key with dots."
    known += [f"optimizer.params.{name}" for name in ("lr", "betas", "eps", "weight_decay", "momentum")]
    known += [f"scheduler.params.{name}" for name in ("warmup_num_steps", "warmup_max_lr", "total_num_steps")]
    key = {"learning_rate": "lr", "max_grad_norm": "gradient_clipping", "zero": "zero_optimization"}.get(key, key)

    def likeness(candidate: str) -> float:
        candidate_block, _, name = candidate.rpartition(".")
        return difflib.SequenceMatcher(None, key.lower(), name).ratio() + 0.1 * (candidate_block == block)

    best = max(known, key=likeness)
    if likeness(best) < 0.65:
        return "Remove it."
    return f"Did you mean {best}?" if "." in best or not block else f"Did you mean {best}, at the top level?"


def _describe(detail: Mapping[str, Any]) -> str:
    path = ".".join(map(str, detail["loc"]))
    message = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if detail["type"] == "missing":
        return f"{path} is missing. Add it."
    if detail["type"] == "model_type":
        message = "it should be a block of settings in braces"
    if isinstance(detail["input"], dict):
        return f"{path}: {message}." if path else f"{message}."
    return f"{path} is {detail['input']!r}, but {message}."


def _ignored_offload(config: Config) -> Iterator[str]:
    zero = config.zero_optimization
    if zero.offload_optimizer.device != "none" and zero.optimizer_offload is None:
        yield "zero_optimization.offload_optimizer is ignored in stage 0. It needs stage 1, 2 or 3."
    if zero.offload_param.device != "none" and zero.param_offload is None:
        yield f"zero_optimization.offload_param is ignored in stage {zero.stage}. It needs stage 3."
