"""How tensor-parallel pieces join. The user's rules come first, and then the checkpoint's own metadata."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase
from typing import Any

from ....catalog.boxes import Shape
from ....errors import UsageError
from ....settings_file import read_settings
from ....storage import Store
from ....wording import option
from ...errors import too_new
from ...torchfile import fields
from ...torchfile.values import as_shape, is_count
from ..files.model_file import ModelFile
from . import splits
from .splits import Split

RULES_FILE = "tp_rules.json"
_AFFINE_MAP_VERSION = 1
_EXACT = re.compile(r"\^((?:\\\W|\w)*)\$")
_REPEAT = re.compile(r"(?<!\\)[*+{]")
_MOST_REPEATS = 4


class Copies(Enum):
    """Every rank holds the whole parameter."""

    EQUAL = "replicated"  # the user says that they are equal, which is checked
    FIRST = "first"  # take rank 0's, even if the others differ
    RECORDED = "recorded"  # the checkpoint says that they are equal, but they may have drifted
    AVERAGED = "averaged"


@dataclass(frozen=True)
class Implied:
    """The split of a parameter that the metadata does not list. It is checked, as some writers omit replicated ones."""

    split: Split


class UserRules:
    def __init__(self, store: Store, path: str | None, step_folder: str) -> None:
        beside = (os.path.join(folder, RULES_FILE) for folder in (step_folder, os.path.dirname(step_folder)))
        self.path = store.absolute(path) if path else next(filter(store.exists, beside), None)
        rules = read_settings(store, self.path, option("tp_rules")) if self.path else {}
        self._rules = {pattern.strip(): self._parse(pattern, rule) for pattern, rule in rules.items()}
        self.unused = dict.fromkeys(self._rules)

    def decide(self, name: str, shapes: Sequence[Shape]) -> Split | Copies | None:
        pattern = next((pattern for pattern in self._rules if name == pattern or fnmatchcase(name, pattern)), None)
        if pattern is None:
            return None
        self.unused.pop(pattern, None)
        if isinstance(rule := self._rules[pattern], Copies):
            return rule
        split = splits.along(shapes, rule["dim"], rule.get("parts", 1))
        return splits.trimmed(split, rule["dim"], rule["size"]) if "size" in rule else split

    def _parse(self, pattern: str, rule: Any) -> Copies | dict[str, Any]:
        if rule in (Copies.EQUAL.value, Copies.FIRST.value):
            return Copies(rule)
        split = {"dim": rule} if type(rule) is int else rule
        if type(split) is dict and split.keys() <= {"dim", "parts", "size"} and type(split.get("dim")) is int:
            parts = split.get("parts", 1)
            numbers = [*(parts if type(parts) is list and parts else [parts]), split.get("size", 1)]
            if all(is_count(number) and number > 0 for number in numbers):
                return split
        raise UsageError(
            f'{self.path} gives {pattern!r} the rule {rule!r}. A rule is the number of a dimension, "replicated", '
            '"first", or an object such as {"dim": 0, "parts": 3, "size": 50257}.'
        )


class RecordedRules:
    """`universal_checkpoint_info`, which AutoTP and Megatron-DeepSpeed write. Malformed parts raise ValueError."""

    def __init__(self, models: Iterable[ModelFile]) -> None:
        first, *_ = models = list(models)
        infos = [info for model in models if type(info := model.tree.get("universal_checkpoint_info")) is dict]
        self._info = info = infos[0] if infos else {}
        self._automatic = bool(fields.lookup(first.config, "tensor_parallel", "autotp_size"))
        if (version := fields.lookup(info, "affine_map", "version")) not in (None, _AFFINE_MAP_VERSION):
            raise too_new(f"The affine map in {first.file}", version, _AFFINE_MAP_VERSION)
        self._maps = _Patterns(fields.lookup(info, "affine_map", "params"))
        self._undescribed = _Patterns(info.get("autotp_unsupported_parameter_patterns"))
        self._replicated = _Patterns(info.get("tp_replicated_parameter_patterns"))
        self._averaged = _Patterns(info.get("parameter_to_average_patterns"))
        self._by_rows = _Patterns(info.get("parameter_with_row_parallelism_patterns"))
        self._two_parts = _Patterns(info.get("parameter_with_2_sub_params_cat_dim_0"))
        self._vocabulary = _Patterns(info.get("vocabulary_parameter_patterns"))
        fused = fields.list_of(info.get("parameter_with_sub_params") or [], dict, first.file, "a fused parameter")
        self._fused = _Patterns(
            {
                pattern: (pattern, entry)
                for entry in fused
                for pattern in fields.list_of(entry.get("patterns"), str, first.file, "a fused parameter")
            }
        )
        self.trimmed: list[str] = []

    @property
    def exist(self) -> bool:
        return any((self._maps, self._replicated, self._averaged, self._by_rows, self._two_parts, self._fused))

    def decide(self, name: str, shapes: Sequence[Shape], is_buffer: bool) -> Split | Copies | Implied | None:
        try:
            return self._decide(name, shapes, is_buffer)
        except (AttributeError, IndexError, KeyError, TypeError, ZeroDivisionError):
            raise ValueError("the checkpoint's description of it is malformed") from None

    def _decide(self, name: str, shapes: Sequence[Shape], is_buffer: bool) -> Split | Copies | Implied | None:
        if self._undescribed.find(name):
            raise ValueError("AutoTP records that it cannot describe its pieces")
        if self._replicated.find(name):
            return Copies.RECORDED
        if entry := self._maps.find(name):
            split = splits.from_affine_map(shapes, entry)
            return Copies.RECORDED if all(shape == split.shape for shape in shapes) else split
        if self._averaged.find(name):
            return Copies.AVERAGED
        if self._two_parts.find(name):
            return splits.along(shapes, 0, 2)
        if found := self._fused.find(name):
            return self._split_fused(shapes, *found)
        if self._by_rows.find(name):
            return splits.along(shapes, 1)
        if self._vocabulary.find(name):
            split, size = splits.along(shapes, 0), fields.count_or_none(self._info.get("original_vocab_size"))
            if self._automatic or size is None or size >= split.shape[0]:  # AutoTP never pads
                return split
            self.trimmed.append(name)
            return splits.trimmed(split, 0, size)
        return Implied(splits.along(shapes, 0)) if self.exist and not is_buffer and shapes[0] else None

    def _split_fused(self, shapes: Sequence[Shape], pattern: str, entry: dict[str, Any]) -> Split:
        dim, spec = entry["partition_dim"], list(entry["shape"])
        parts = spec[dim]
        recorded = fields.lookup(self._info, "sub_param_shard_widths", pattern)
        if recorded is None and type(parts) is int and self._automatic:  # a count, where Megatron gives a size
            if len(spec) != len(shapes[0]):
                raise ValueError("the checkpoint does not record the sizes of its parts")
            return splits.along(shapes, dim, max(parts, 1))
        view = [sum(size) if type(size) in (tuple, list) else size for size in spec]
        if -1 in view:
            view[view.index(-1)] = sum(map(math.prod, shapes)) // -math.prod(view)
        sizes = as_shape(parts) if type(parts) in (tuple, list) else (view[dim],)
        widths = splits.even_widths(sizes, len(shapes)) if recorded is None else recorded
        if not all(is_count(width) for part in widths for width in part):
            raise TypeError
        return splits.in_view(shapes, as_shape(view), dim, widths)


class _Patterns:
    """Regular expressions that match from the start of a name, each with a value."""

    def __init__(self, patterns: Any) -> None:
        self._exact: dict[str, Any] = {}
        self._loose: list[tuple[str, Any]] = []
        listed = [(pattern, True) for pattern in patterns] if type(patterns) in (list, tuple) else []
        for pattern, value in patterns.items() if type(patterns) is dict else listed:
            if match := _EXACT.fullmatch(str(pattern)):
                self._exact[re.sub(r"\\(.)", r"\1", match[1])] = value
            else:
                self._loose.append((str(pattern), value))

    def __bool__(self) -> bool:
        return bool(self._exact or self._loose)

    def find(self, name: str) -> Any:
        if name in self._exact:
            return self._exact[name]
        return next((value for pattern, value in self._loose if _matches(pattern, name)), None)


def _matches(pattern: str, name: str) -> bool:
    """Patterns come from the checkpoint, so those that could backtrack for a very long time are refused."""
    try:
        branches = pattern.count("?") + pattern.count("|")
        if len(_REPEAT.findall(pattern)) <= _MOST_REPEATS and branches <= 16 and not re.search(r"\)[*+{]", pattern):
            return re.match(pattern, name) is not None
    except (re.error, OverflowError, RecursionError):
        pass
    raise ValueError(f"the checkpoint's pattern {pattern[:80]!r} is malformed or too intricate to run")
