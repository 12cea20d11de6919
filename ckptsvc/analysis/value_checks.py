"""verify's checks of tensor values, and the findings that they give.

Each check first tests a block with one or two cheap passes, and locates elements only if that test fails.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..catalog import WEIGHT, DType, Parameter, Tensor
from ..catalog.boxes import coordinates
from ..formats.base import UnusedTensor
from ..storage import File, relative_to_step
from ..wording import counted
from .findings import WORKING_COPY, Finding, Severity
from .scan import Array, Block

# The states of torch.optim, Adafactor and Apex that cannot be negative.
SECOND_MOMENTS = frozenset(
    [
        "exp_avg_sq",
        "max_exp_avg_sq",
        "exp_avg_sq_row",
        "exp_avg_sq_col",
        "square_avg",
        "acc_delta",
        "sum",
        "exp_inf",
        "row_var",
        "col_var",
        "variance",
    ]
)
_FP32_INFINITY_BITS = 0x7F800000
_HALF_BF16_ULP = 0x8000
# The number of mantissa bits, and the smallest subnormal.
_PRECISION = {DType.BF16: (7, 2.0**-133), DType.F16: (10, 2.0**-24)}
_BF16_LARGEST = float.fromhex("0x1.fep127")
_MAX_LISTED = 10_000
_PROBLEMS = {
    "nan": "NaN",
    "inf": "infinite",
    "negative_second_moment": "negative, which a second moment cannot be",
    "copy_mismatch": "different from the model's own copy by more than rounding",
    "replica_mismatch": "different from the replica on another rank, which is the one that is exported",
}


class FindingKey(NamedTuple):
    code: str
    state: str
    file: File


class Tally(NamedTuple):
    elements: int
    first: int  # the row-major position of the first


Tallies = dict[FindingKey, Tally]
_Flagged = tuple[str, str, Tensor, Array]  # the code, the state, the stored tensor, and a mask over the block


@dataclass(frozen=True)
class ValueCheck:
    """A scan job for one weight or optimizer state, together with its replicas and its 16-bit copy."""

    parameter: Parameter
    state: str
    tensor: Tensor
    replicas: tuple[Tensor, ...]
    working_copy: Tensor | None
    is_packed: bool = False  # 4-bit codes in a float dtype, in which any bits are valid

    @classmethod
    def all_of(cls, parameter: Parameter, is_packed: bool) -> Iterator[ValueCheck]:
        for state, tensor in parameter.tensors.items():
            copy = parameter.working_copy if state == WEIGHT else None
            yield cls(parameter, state, tensor, parameter.replicas.get(state, ()), copy, is_packed)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.tensor, *self.replicas, *(() if self.working_copy is None else (self.working_copy,))

    def measure(self, block: Block) -> Tallies:
        flagged = self._flag_bits(block) if self.is_packed else self._flag_values(block)
        tallies: Tallies = {}
        for code, state, stored, mask in flagged:
            for file, tally in _by_file(stored, block.start, mask):
                _add(tallies, FindingKey(code, state, file), tally)
        return tallies

    def _flag_bits(self, block: Block) -> list[_Flagged]:
        bits = block.read_bits(self.tensor, "values")
        return [("replica_mismatch", self.state, one, bits != block.read_bits(one, "copy")) for one in self.replicas]

    def _flag_values(self, block: Block) -> list[_Flagged]:
        tensor, copy = self.tensor, self.working_copy
        values = block.read(tensor)
        largest = _largest(values, self.state in SECOND_MOMENTS)
        flagged = [] if largest < np.inf else self._invalid_values(values, tensor)
        has_invalid = bool(flagged)
        if copy is not None and not _surely_rounds_to(values, largest, copy, block):
            flagged += _invalid_copies(values, tensor, block.read(copy, "copy"), copy)
        for replica in self.replicas:
            others = block.read(replica, "copy")
            if (differs := values != others).any() or has_invalid:
                # Non-finite values get their own finding. For an infinity in a buffer that is only a warning,
                # so a replica that differs there is still reported.
                has_own_finding = np.isnan if self.parameter.kind == "buffer" else lambda array: ~np.isfinite(array)
                flagged += self._invalid_values(others, replica)
                flagged.append(
                    (
                        "replica_mismatch",
                        self.state,
                        replica,
                        differs & ~has_own_finding(values) & ~has_own_finding(others),
                    )
                )
        return flagged

    def merge(self, earlier: Tallies, later: Tallies) -> Tallies:
        for key, tally in later.items():
            _add(earlier, key, tally)
        return earlier

    def _invalid_values(self, values: Array, tensor: Tensor) -> list[_Flagged]:
        masks = [("nan", np.isnan(values)), ("inf", np.isinf(values))]
        if self.state in SECOND_MOMENTS and values.dtype.kind == "f":
            masks.append(("negative_second_moment", (values < 0) & (values > -np.inf)))
        return [(code, self.state, tensor, mask) for code, mask in masks if mask.any()]


def _largest(values: Array, second_moment: bool) -> float:
    """The largest magnitude of floats. It is infinite or NaN if any value may be invalid."""
    if not len(values) or values.dtype.kind not in "fc":
        return 0.0
    if second_moment and values.dtype == np.float32:
        bits = values.view(np.uint32).max()
        return float(bits.view(np.float32)) if bits < _FP32_INFINITY_BITS else np.inf  # negatives are larger too
    if second_moment or values.dtype.kind == "c":
        return np.inf
    return max(-float(values.min()), float(values.max()))  # NaN if any value is


def _surely_rounds_to(masters: Array, largest: float, copy: Tensor, block: Block) -> bool:
    """A fast test for the usual case, in which every master rounds to its copy. False means "not sure"."""
    in_range = largest <= (float(np.finfo(np.float16).max) if copy.dtype is DType.F16 else _BF16_LARGEST)
    if masters.dtype != np.float32 or not len(masters) or not in_range:
        return False
    if copy.dtype in (DType.F16, DType.F32):
        rounded = masters.astype(copy.dtype.full_name, copy=False).view(f"u{copy.dtype.size}")
        return np.array_equal(rounded, block.read_bits(copy, "copy"))
    if copy.dtype is not DType.BF16:
        return False
    distance = block.scratch("distance", np.uint32)
    np.copyto(distance, block.read_bits(copy, "copy"))
    distance <<= 16
    distance -= masters.view(np.uint32)
    signed = distance.view(np.int32)
    return bool(signed.min() >= -_HALF_BF16_ULP and signed.max() <= _HALF_BF16_ULP)


def _invalid_copies(masters: Array, master: Tensor, copies: Array, copy: Tensor) -> list[_Flagged]:
    """Where the master is not finite it has its own finding, so the copy gets none."""
    if copy.dtype is DType.F16:
        differs = masters.astype(np.float16) != copies
    else:
        differs = masters.astype(copies.dtype, copy=False) != copies
    if copy.dtype.is_float and differs.any():
        differs &= np.isfinite(masters)
        if copy.dtype in _PRECISION:  # allow a tie to round either way
            bits, smallest = _PRECISION[copy.dtype]
            step = np.maximum(np.ldexp(1.0, np.frexp(masters)[1] - 1 - bits), smallest)
            differs &= ~(np.abs(masters.astype(np.float64) - copies) <= np.where(masters == 0, 0, step / 2))
    if not differs.any() and np.isfinite(copies).all():
        return []
    is_finite = np.isfinite(masters)
    masks = [
        ("nan", WORKING_COPY, copy, is_finite & np.isnan(copies)),
        ("inf", WORKING_COPY, copy, is_finite & np.isinf(copies)),
        ("copy_mismatch", WEIGHT, master, differs & np.isfinite(copies)),
    ]
    return [entry for entry in masks if entry[3].any()]


def _by_file(tensor: Tensor, start: int, mask: Array) -> Iterator[tuple[File, Tally]]:
    """`mask` flags elements from `start` on."""
    for fragment in tensor.fragments(start, start + len(mask)):
        if (box := fragment.box) is None:
            own = mask[fragment.start - start : fragment.stop - start]
            if count := int(np.count_nonzero(own)):
                yield fragment.file, Tally(count, fragment.start + int(own.argmax()))
            continue
        within = np.unravel_index(np.arange(fragment.start, fragment.stop), box.shape)
        positions = np.ravel_multi_index(
            tuple(index + corner for index, corner in zip(within, box.corner, strict=True)), tensor.shape
        )
        if len(hits := positions[mask[positions - start]]):
            yield fragment.file, Tally(len(hits), int(hits[0]))


def _add(tallies: Tallies, key: FindingKey, tally: Tally) -> None:
    known = tallies.get(key)
    tallies[key] = tally if known is None else Tally(known.elements + tally.elements, min(known.first, tally.first))


@dataclass(slots=True)
class _Sum:
    first_parameter: str
    parameters: int = 0
    values: int = 0


class ValueFindings:
    """A diverged run could give millions. The first are listed singly, and the rest summed by code, state and file."""

    def __init__(self, step: str) -> None:
        self._step = step
        self._listed: list[Finding] = []
        self._rest: dict[tuple[Severity, FindingKey], _Sum] = {}

    def add(self, check: ValueCheck, tallies: Tallies) -> None:
        name = check.parameter.name
        for key, (count, first) in sorted(tallies.items(), key=lambda item: item[1].first):
            code, state, file = key
            # Masks and the bounds of quantizers are infinite on purpose.
            severity: Severity = "warning" if code == "inf" and check.parameter.kind == "buffer" else "fault"
            if len(self._listed) >= _MAX_LISTED:
                self._sum_up(severity, key, name, count)
                continue
            at = list(coordinates(first, check.tensor.shape))
            message = f"{_describe(count, f'{name} ({state})', key)}. The first is at {at}."
            self._listed.append(
                Finding(severity, code, message, name, state, count, first, at, file.rank, self._name(file))
            )

    def add_unused(self, unused: UnusedTensor, tallies: Tallies) -> None:
        """For a tensor that is not in the catalog. Unless it is optimizer state, only a NaN counts, as a warning."""
        for key, (count, first) in tallies.items():
            code, state, file = key
            if not (unused.is_optimizer_state or code == "nan"):
                continue
            severity: Severity = "fault" if unused.is_optimizer_state else "warning"
            name = "/".join(unused.keys)
            if len(self._listed) >= _MAX_LISTED:
                self._sum_up(
                    severity, FindingKey(code, state if unused.is_optimizer_state else "weight", file), name, count
                )
                continue
            message = f"{_describe(count, f'the entry {name}', key)}."
            about = (
                None,
                state if unused.is_optimizer_state else None,
                count,
                first,
                None,
                file.rank,
                self._name(file),
            )
            self._listed.append(Finding(severity, code, message, *about))

    def _name(self, file: File) -> str:
        return relative_to_step(file.path, self._step)

    def _sum_up(self, severity: Severity, key: FindingKey, name: str, count: int) -> None:
        total = self._rest.setdefault((severity, key), _Sum(name))
        total.parameters += 1
        total.values += count

    def all(self) -> list[Finding]:
        findings = list(self._listed)
        for (severity, key), total in self._rest.items():
            code, state, file = key
            whose = f"{counted(total.parameters, 'more parameter')} ({state}), from {total.first_parameter} on,"
            message = f"{_describe(total.values, whose, key)}."
            findings.append(
                Finding(severity, code, message, None, state, total.values, rank=file.rank, file=self._name(file))
            )
        return findings


def _describe(count: int, whose: str, key: FindingKey) -> str:
    return f"{counted(count, 'value')} of {whose} in {key.file} {'is' if count == 1 else 'are'} {_PROBLEMS[key.code]}"
