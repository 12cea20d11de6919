"""What a revision under /hub means: branch names such as `merged-bf16`, and the commits that they point to.

A commit is not stored. Its first digits say what was asked for, and the rest is a hash of the files' ETags. So it
survives a restart, and stops resolving once an input changes.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..options import FLOAT_TYPES, ExportOptions

KINDS = ("", "hf", "merged", "adapter")
HASH_LENGTH = 10  # of the hash at the end of a checkpoint's id
_PLAIN_DIGITS = {"fp32": "3", "bf16": "b", "fp16": "f"}  # a plain export's commit has no other field
_DTYPES = tuple(_PLAIN_DIGITS)
_COMMIT = re.compile(
    r"c(?P<kind>[0-3])(?P<dtype>[0-2])(?P<switches>[0-3])(?P<last>[0-9]{3})(?P<step>[0-9a-f]{10})(?P<base>[0-9a-f]{10})"
    r"[0-9a-f]{13}"
)
_NONE = "0" * HASH_LENGTH
ADVICE = (
    "Choose main, or join any of these with -: hf, merged or adapter; dequantized; lastN, and linear; "
    f"{', '.join(FLOAT_TYPES)}. Add +ID for a base. A commit is valid only until the checkpoint changes."
)


@dataclass(frozen=True)
class Revision:
    kind: str = ""
    dtype: str = "fp32"
    dequantized: bool = False
    linear: bool = False
    last: int = 0
    # Each is a checkpoint's id, or in a commit the hash that it ends with.
    step: str | None = None  # set if the repository is a run, so that its commits outlast the next save
    base: str | None = None

    @classmethod
    def parse(cls, text: str) -> Revision | None:
        if match := _COMMIT.fullmatch(text):
            step, base = (None if match[name] == _NONE else match[name] for name in ("step", "base"))
            linear, dequantized = map(bool, divmod(int(match["switches"]), 2))
            kind, dtype = KINDS[int(match["kind"])], _DTYPES[int(match["dtype"])]
            return cls(kind, dtype, dequantized, linear, int(match["last"]), step, base)
        if is_commit(text):
            return next((cls(dtype=dtype) for dtype, digit in _PLAIN_DIGITS.items() if text[0] == digit), None)
        words, plus, base = text.partition("+")
        fields: dict[str, object] = {"base": base} if plus else {}
        for word in words.split("-") if words != "main" else ():
            field, value = _meaning(word)
            if not field or field in fields:
                return None
            fields[field] = value
        return None if "linear" in fields and "last" not in fields else replace(cls(), **fields)  # type: ignore[arg-type]

    @classmethod
    def of(cls, options: ExportOptions) -> Revision | None:
        """None if no revision gives exactly this export."""
        kind = "adapter" if options.adapter else "merged" if options.merge_lora else "hf" if options.to == "hf" else ""
        linear = options.weights == "linear"
        revision = cls(kind, options.dtype, options.dequantize, linear, options.last or 0, base=options.base)
        is_same = replace(revision.options(options.base, 1), max_shard_size=None) == options
        return revision if is_same and "/" not in (options.base or "") and (options.last or not linear) else None

    @property
    def branch(self) -> str:
        words = self.kind, "dequantized" * self.dequantized, self.last and f"last{self.last}", "linear" * self.linear
        return "-".join([*map(str, filter(None, words)), self.dtype]) + (f"+{self.base}" if self.base else "")

    def options(self, base: str | None, shard_size: int) -> ExportOptions:
        return ExportOptions(
            dtype=self.dtype,
            max_shard_size=shard_size,
            to="hf" if self.kind in ("hf", "merged") else "safetensors",
            merge_lora=self.kind == "merged",
            adapter=self.kind == "adapter",
            dequantize=self.dequantized,
            last=self.last or None,
            weights="linear" if self.linear else "uniform",
            base=base,
        )

    def commit(self, id: str, etags: Iterable[tuple[str, str]]) -> str:
        fields = _PLAIN_DIGITS[self.dtype]
        if self != Revision(dtype=self.dtype):
            step, base = ((id or _NONE)[-HASH_LENGTH:] for id in (self.step, self.base))
            switches = 2 * self.linear + self.dequantized
            fields = f"c{KINDS.index(self.kind)}{_DTYPES.index(self.dtype)}{switches}{self.last:03}{step}{base}"
        return (fields + hashlib.sha256(ascii([id, *etags]).encode()).hexdigest())[:40]


def is_commit(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}", text) is not None


def _meaning(word: str) -> tuple[str, object]:
    """The field of a Revision that this part of a branch's name sets, and its value."""
    if re.fullmatch("last[1-9][0-9]{0,2}", word):
        return "last", int(word.removeprefix("last"))
    if word in ("dequantized", "linear"):
        return word, True
    return "dtype" if word in _DTYPES else "kind" if word and word in KINDS else "", word
