"""The options of an export. Each is declared once, as a field of `ExportOptions`.

The command-line flag, the query parameter, the job field, the client's keyword, the web page's control and
docs/reference/cli.md all follow from the field. `ckptsvc.convert` lists its keywords itself, for editors and type
checkers; a test compares the two.

To add an option, add a field at the end. Never rename or reorder fields, and never change a default: job records store
the names, and `batch` hashes the options that differ from their defaults, in this order.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from .catalog import DType
from .errors import UsageError
from .storage import urls
from .wording import option

PathLike = str | os.PathLike[str]
Rows = slice | range | tuple[int, int]

FLOAT_TYPES = {"fp32": DType.F32, "bf16": DType.BF16, "fp16": DType.F16}
DEFAULT_SHARD_SIZE = 5 * 10**9
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


class Option(NamedTuple):
    """What a front end needs to know to offer an option. A bool default makes a switch, and a tuple a list."""

    default: Any
    help: str
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    is_path: bool = False  # a server takes paths only in jobs, and only under its roots
    is_model: bool = False  # a path that is read as a checkpoint; a server takes a checkpoint's id too, also in a query
    for_reading: bool = False  # it decides how the source is read, so commands that export nothing take it too
    needs_folder: bool = False  # it makes no sense for an export to a single file
    label: str | None = None  # its name on the web page, where that is not its own name in words

    @property
    def is_switch(self) -> bool:
        return isinstance(self.default, bool)

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, tuple)


_MODEL = {"is_path": True, "is_model": True}
_READ_FROM = {"is_path": True, "for_reading": True}
_ASSETS = {"is_path": True, "needs_folder": True}


def _declare(default: Any, help: str, metavar: str | None = None, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(default, help, metavar, **more)})


@dataclass(frozen=True)
class ExportOptions:
    """Everything that decides what an export holds, as hashable values that JSON can store."""

    optimizer: bool = _declare(False, "export the optimizer's state too", label="Optimizer state")
    dtype: str = _declare("fp32", "the type of float weights and buffers", choices=tuple(FLOAT_TYPES), label="Type")
    shard_dirs: tuple[str, ...] = _declare(
        (), "another node's folder with more shards of the step", "DIR", label="Other shard folders", **_READ_FROM
    )
    tp_rules: str | None = _declare(
        None, "how tensor-parallel pieces join, if the checkpoint does not say", "FILE", label="TP rules", **_READ_FROM
    )
    assets_from: str | None = _declare(
        None,
        "copy config.json and tokenizer files from this folder",
        "DIR",
        label="Config and tokenizer from",
        **_ASSETS,
    )
    allow_missing: bool = _declare(False, "export what is there, even if weights or optimizer files are missing")
    include: tuple[str, ...] = _declare((), "export only the tensors whose names match", "GLOB")
    exclude: tuple[str, ...] = _declare((), "leave out the tensors whose names match", "GLOB")
    trainable_only: bool = _declare(False, "leave out frozen parameters and buffers")
    adapter: bool = _declare(False, "export only a PEFT run's adapter, for PeftModel.from_pretrained")
    strip_prefix: str | None = _declare(None, "remove this from the start of names", "PREFIX")
    rename: tuple[str, ...] = _declare((), "replace text in names, in the order given", "OLD=NEW")
    tied: str = _declare(
        "copy", "write a tied weight under every name, or only once", choices=("copy", "once"), label="Tied weights"
    )
    max_shard_size: int | str | None = _declare(
        None, "split into files of about this size (default: 5GB)", "SIZE", needs_folder=True, label="Largest file"
    )
    key: str | None = _declare(
        None,
        "which state dict or model to read, such as ema, if there are several",
        "NAME",
        for_reading=True,
        label="Model",
    )
    keep_fp32: tuple[str, ...] = _declare(
        (), "write the tensors whose names match in fp32, whatever the dtype", "GLOB", label="Keep in fp32"
    )
    base: str | None = _declare(
        None,
        "take the weights, config and tokenizer that the run lacks from this model",
        "SRC",
        label="Base model",
        **_MODEL,
    )
    merge_lora: bool = _declare(
        False, "merge a LoRA adapter into the weights, as PEFT's merge_and_unload does", label="Merge LoRA"
    )
    dequantize: bool = _declare(False, "turn block-scaled FP8 weights into the dtype")
    last: int | None = _declare(
        None, "average this many steps of the run, ending with the chosen one", "N", label="Steps to average"
    )
    weights: str = _declare(
        "uniform", "an average's weights, from oldest to newest", "uniform|linear|W1,W2,...", label="Averaging weights"
    )
    average_with: tuple[str, ...] = _declare((), "average with this model too", "SRC", **_MODEL)
    to: str = _declare(
        "safetensors",
        "safetensors keeps the checkpoint's names; hf writes what save_pretrained would; torch, pytorch_model.bin",
        choices=("safetensors", "hf", "torch"),
        label="Format",
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        for name, declared in OPTIONS.items():
            value = getattr(self, name)
            if declared.is_list:
                object.__setattr__(self, name, as_tuple(value))
            elif declared.choices and value not in declared.choices and name != "dtype":  # it has long names too
                choices = " or ".join(map(repr, declared.choices))
                raise UsageError(f"{option(name)} takes {choices}, not {value!r}.", option=name)
        _ = self.float_type, self.renames, self.shard_bytes  # each raises if its option is invalid
        self._check_combining()
        if self.optimizer and self.to == "torch":
            raise UsageError(
                f"{option('to', 'torch')} writes the weights alone. Leave out {option('optimizer')}, or use reshard.",
                option="optimizer",
            )

    def _check_combining(self) -> None:
        if self.last is not None:
            if not re.fullmatch("[1-9][0-9]{0,2}", str(self.last)):
                raise UsageError(f"{option('last')} takes a number from 1 to 999, not {self.last!r}.", option="last")
            object.__setattr__(self, "last", int(self.last))
        if not isinstance(self.weights, str):  # numbers, from Python
            object.__setattr__(self, "weights", ",".join(map(str, self.weights)))
        if self.weights not in ("uniform", "linear"):
            _parse_weights(self.weights)
        if self.optimizer and not self.keeps_optimizer:
            raise UsageError(
                f"Merged or averaged weights have no optimizer state. Leave out {option('optimizer')}.",
                option="optimizer",
            )
        if self.merge_lora and self.adapter:
            raise UsageError(f"Give either {option('merge_lora')} or {option('adapter')}, not both.", option="adapter")

    @property
    def keeps_optimizer(self) -> bool:
        """Whether the run's optimizer state still belongs to the weights that are exported."""
        return not (self.merge_lora or self.last or self.average_with)

    @property
    def combines(self) -> bool:
        """Whether the export takes more from its inputs than the tensors of one checkpoint, as they are stored."""
        return self.base is not None or self.dequantize or not self.keeps_optimizer

    def weights_of(self, count: int) -> list[float]:
        """For an average of `count` sources. They are not yet divided by their sum."""
        if self.weights in ("uniform", "linear"):
            return [1.0 if self.weights == "uniform" else index + 1.0 for index in range(count)]
        if len(weights := _parse_weights(self.weights)) != count:
            raise UsageError(f"{option('weights')} has {len(weights)} numbers for {count} sources.", option="weights")
        return weights

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> ExportOptions:
        """From a function's arguments or a parsed command line. Entries that are not export options are ignored."""
        return cls(**{name: keywords[name] for name in OPTIONS if name in keywords})._with_paths(as_path)

    @classmethod
    def for_reading(cls, keywords: Mapping[str, Any]) -> ExportOptions:
        """Like `of`, but takes only the options that decide how a source is read."""
        return cls.of({name: keywords[name] for name in OPTIONS if OPTIONS[name].for_reading and name in keywords})

    @property
    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {name: getattr(self, name) for name in OPTIONS if getattr(self, name) != OPTIONS[name].default}

    @property
    def paths(self) -> list[str]:
        """The files and folders that the options name."""
        return [path for name, value in self.given.items() if OPTIONS[name].is_path for path in as_tuple(value)]

    def with_absolute_paths(self) -> ExportOptions:
        return self._with_paths(lambda path: urls.absolute_source(as_path(path)))

    @property
    def float_type(self) -> DType:
        return parse_dtype(self.dtype)

    @property
    def renames(self) -> list[tuple[str, str]]:
        return [_parse_rename(entry) for entry in self.rename]

    @property
    def shard_bytes(self) -> int:
        return DEFAULT_SHARD_SIZE if self.max_shard_size is None else _parse_size(self.max_shard_size)

    def _with_paths(self, convert: Callable[[PathLike], str]) -> ExportOptions:
        paths: dict[str, Any] = {
            name: tuple(map(convert, value)) if OPTIONS[name].is_list else convert(value)
            for name, value in self.given.items()
            if OPTIONS[name].is_path
        }
        return replace(self, **paths)


OPTIONS: dict[str, Option] = {declared.name: declared.metadata["option"] for declared in fields(ExportOptions)}
# The options of a download. The name of the requested file decides whether it holds optimizer state.
QUERY_OPTIONS = {
    name: declared
    for name, declared in OPTIONS.items()
    if (declared.is_model or not declared.is_path) and name != "optimizer"
}


def as_tuple(values: Any) -> tuple[Any, ...]:
    """A single string or path counts as a list of one, and a mapping as its items."""
    if isinstance(values, str | os.PathLike):
        return (values,)
    return tuple(values.items() if isinstance(values, Mapping) else values)


def as_path(path: PathLike) -> str:
    if not (text := os.fsdecode(path)):  # usually an unset shell variable, so it must not mean "."
        raise UsageError("A path is empty. Name the file or folder; the current folder is `.`.")
    return os.path.expanduser(text)


def dtype_name(dtype: object) -> str:
    """A torch dtype as the option's own value, so that `torch.bfloat16` and "bf16" give equal options."""
    return {f"torch.{stored.full_name}": name for name, stored in FLOAT_TYPES.items()}.get(str(dtype), str(dtype))


def parse_dtype(name: str) -> DType:
    by_name = FLOAT_TYPES | {dtype.full_name: dtype for dtype in FLOAT_TYPES.values()}
    if name not in by_name:
        raise UsageError(
            f"{name!r} is not a dtype that can be exported. Choose from: {', '.join(FLOAT_TYPES)}.", option="dtype"
        )
    return by_name[name]


def _parse_size(size: int | str) -> int:
    """Units are decimal, as on the Hugging Face Hub, unless they are spelt KiB, MiB, GiB or TiB."""
    if match := _SIZE.fullmatch(str(size).strip()):
        power = " kmgt".index((match[2] or " ").lower())
        if (count := round(float(match[1]) * (1024 if match[3] else 1000) ** power)) > 0:
            return int(count)
    raise UsageError(
        f"{size!r} is not a size. Give a positive number of bytes, or one like 500MB or 5GB.", option="max_shard_size"
    )


def _parse_weights(text: str) -> list[float]:
    try:
        weights = [float(word) for word in text.strip(" ,").split(",")]
    except ValueError:
        weights = []
    if not all(0 <= weight < 1e100 for weight in weights) or sum(weights) < 1e-100:
        raise UsageError(
            f"{option('weights')} takes uniform, linear or numbers such as 1,2,0.5, not {text!r}. No number may be "
            "negative, and one must be above 0.",
            option="weights",
        )
    return weights


def _parse_rename(entry: str | Iterable[str]) -> tuple[str, str]:
    """`entry` is "OLD=NEW", or a pair from a Python mapping, where OLD may contain "="."""
    pair = entry.split("=", 1) if isinstance(entry, str) else list(entry)
    if len(pair) != 2 or not pair[0]:
        raise UsageError(
            f"{option('rename')} takes OLD=NEW, such as blocks.=layers., not {'='.join(pair)!r}.", option="rename"
        )
    return pair[0], pair[1]


def parse_rows(text: str) -> slice:
    if not (match := re.fullmatch(r"(-?[0-9]{1,18})?:(-?[0-9]{1,18})?", text)):
        raise UsageError(f"Give rows as START:STOP, such as 0:128, not {text!r}.", option="rows")
    return slice(*(None if bound is None else int(bound) for bound in match.groups()))


def as_slice(rows: Rows) -> slice:
    """A list is refused, because in numpy it would mean single rows and not a range."""
    if isinstance(rows, slice | range):
        return slice(rows.start, rows.stop, rows.step)
    if isinstance(rows, tuple) and len(rows) == 2:
        return slice(*rows)
    raise UsageError(f"Give rows as a slice, such as slice(0, 128), not {rows!r}.", "invalid_rows", option="rows")
