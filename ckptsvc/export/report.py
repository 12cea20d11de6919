"""What a user should know about an export once it is written."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ..catalog import DType
from ..options import ExportOptions
from ..transforms.cast import QUANTIZED, REQUESTED
from ..wording import byte_size, counted, option, some
from .inputs import Inputs
from .plan import Plan

_16_BIT = (DType.BF16, DType.F16)
# Their values differ by less than bf16 can tell apart, and they decide which experts a token is sent to.
_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")


@dataclass(frozen=True)
class Report:
    source: str  # the path of the step that was read
    chosen: str  # why that step was chosen
    step: int | None
    output: str
    files: dict[str, int]  # the size of each
    size: int
    tensor_count: int
    missing: list[str]  # weights that the checkpoint never stored
    from_16_bit: list[str]  # weights that have no fp32 master
    overflows: dict[str, int]  # by tensor, the finite values that became infinite
    checked_bytes: int
    unchecked_bytes: int
    dry_run: bool
    notes: list[str]
    warnings: list[str]


def from_16_bit(plan: Plan) -> list[str]:
    weights = (p for p in plan.catalog.stored if p.kind != "buffer" and p.weight.dtype in _16_BIT)
    return [p.name for p in weights if p.fixed_dtype is None or p.fixed_dtype.reason != QUANTIZED]


def input_notes(inputs: Inputs) -> list[str]:
    notes = [f"The base is {inputs.base.source.catalog.path}."] if inputs.base else []
    if len(inputs.steps) > 1:
        weights = inputs.options.weights_of(len(inputs.steps))
        for (source, _), weight in zip(inputs.steps, weights, strict=True):
            notes.append(f"Averaged {source.catalog.path}, with the weight {weight / sum(weights):.4g}.")
    return notes


def conversion_notes(plan: Plan, options: ExportOptions, lacks_config: bool) -> list[str]:
    catalog, notes = plan.catalog, []
    if catalog.training.precision == "bf16" and options.float_type is DType.F32:
        bf16 = option("dtype", "bf16")
        notes.append(f"The run trained in bf16: {bf16} gives the weights that it computed with, at half the size.")
    if options.optimizer and not any(parameter.states for parameter in catalog.stored):
        notes.append("The optimizer has no state tensors: it has not taken a step yet, or it keeps none.")
    if options.optimizer and not all(group.hyperparameters for group in catalog.groups):
        notes.append("The checkpoint holds no hyperparameters, as with elastic_checkpoint, so optimizer.json has none.")
    if lacks_config:
        assets_from = option("assets_from")
        notes.append(f"No config.json lies beside the checkpoint. For from_pretrained, add one with {assets_from}.")
    return notes


def tensor_notes(plan: Plan, unchecked_bytes: int) -> list[str]:
    """Which tensors were not cast, which came from 16 bits, and how much had no checksum."""
    not_cast: dict[str, list[str]] = {}  # by reason
    for parameter in plan.catalog.stored:
        fixed = parameter.fixed_dtype
        if fixed and fixed.reason != REQUESTED and fixed.dtype is not plan.catalog.float_dtype:
            not_cast.setdefault(fixed.reason, []).append(parameter.name)
    notes = [
        f"Did not cast {counted(len(names), 'tensor')}, because {reason}: {some(names, 3)}."
        for reason, names in not_cast.items()
    ]
    fp8 = (p for p in plan.catalog.stored if p.weight.dtype.is_float and p.weight.dtype.size == 1)
    if names := [parameter.name for parameter in fp8 if parameter.fixed_dtype is None]:
        notes.append(f"These FP8 tensors have no scales, so they were cast like any other weight: {some(names, 3)}.")
    if names := from_16_bit(plan):
        notes.append(
            f"{counted(len(names), 'weight')} came from a 16-bit copy, because no fp32 master exists: {some(names, 3)}."
        )
    if unchecked_bytes:
        cause = "only a part of their storages was read, or " if plan.catalog.checksums else ""
        notes.append(f"{byte_size(unchecked_bytes)} could not be checked: {cause}the source has no checksums for them.")
    return notes


def loss_warnings(plan: Plan, overflows: Counter[str]) -> list[str]:
    """Casts that may have changed the model."""
    outputs = [output for file in plan.files for output in file.outputs]
    warnings = []
    if overflows:
        dtype = next(output.entry.dtype for output in outputs if output.entry.name in overflows)
        where = some((f"{name} ({count:,})" for name, count in sorted(overflows.items())), 4)
        advice = (
            f"Use {option('dtype', 'bf16')} or fp32." if dtype is DType.F16 else "Check the weights: they are enormous."
        )
        label = "fp16" if dtype is DType.F16 else dtype.full_name
        warnings.append(
            f"{label} overflow: {counted(overflows.total(), 'value')} became infinite, in {where}. {advice}"
        )
    cast = [output for output in outputs if output.dtype is not output.source.dtype]
    if narrowed := [output.entry.name for output in cast if output.source.dtype is DType.F64]:
        warnings.append(f"Rounded from fp64: {some(narrowed, 4)}.")
    rounded = [o.entry.name for o in cast if o.source.dtype is DType.F32 and o.dtype in _16_BIT]
    if biases := [name for name in rounded if name.endswith(_ROUTER_BIASES)]:
        keep = option("keep_fp32", f"*{biases[0].rpartition('.')[2]}")
        warnings.append(f"Rounding {some(biases, 2)} can send tokens to other experts. Use {keep} to keep it.")
    return warnings
