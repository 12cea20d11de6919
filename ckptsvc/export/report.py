"""What a user should know about an export once it is written."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ..catalog import Catalog, DType
from ..options import ExportOptions
from ..wording import byte_size, counted, some
from .assets import Assets
from .plan import Plan


@dataclass(frozen=True)
class Report:
    source: str  # the step that was taken
    chosen: str  # and why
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
    parameters = plan.selection.parameters
    return [name for name, p in parameters.items() if p.kind != "buffer" and p.weight.dtype in (DType.BF16, DType.F16)]


def conversion_notes(catalog: Catalog, plan: Plan, options: ExportOptions, assets: Assets | None) -> list[str]:
    notes = []
    if catalog.training.precision == "bf16" and options.float_type is DType.F32:
        notes.append("The run trained in bf16: --dtype bf16 gives the weights that it computed with, at half the size.")
    if options.optimizer and not any(parameter.states for parameter in plan.selection.parameters.values()):
        notes.append("The optimizer has no state tensors: it has not taken a step yet, or it keeps none.")
    if options.optimizer and not all(group.hyperparameters for group in catalog.groups):
        notes.append("The checkpoint holds no hyperparameters, as with elastic_checkpoint, so optimizer.json has none.")
    if assets is not None and assets.config is None and not options.adapter:
        notes.append("No config.json lies beside the checkpoint. For from_pretrained, add one with --assets-from DIR.")
    return notes


def provenance_notes(catalog: Catalog, plan: Plan, unchecked_bytes: int) -> list[str]:
    notes = []
    if names := from_16_bit(plan):
        notes.append(
            f"{counted(len(names), 'weight')} came from a 16-bit copy, because no fp32 master exists: {some(names, 3)}."
        )
    if unchecked_bytes:
        cause = "only a part of their storages was read, or" if catalog.checksums else "as"
        notes.append(
            f"{byte_size(unchecked_bytes)} could not be checked: {cause} the source has no checksums for them."
        )
    return notes


def loss_warnings(plan: Plan, overflows: Counter[str]) -> list[str]:
    outputs = [output for file in plan.files for output in file.outputs]
    warnings = []
    if overflows:
        dtype = next(output.entry.dtype for output in outputs if output.entry.name in overflows)
        where = some((f"{name} ({count:,})" for name, count in sorted(overflows.items())), 4)
        cure = "Use --dtype bf16 or fp32." if dtype is DType.F16 else "Check the weights: they are enormous."
        label = "fp16" if dtype is DType.F16 else dtype.full_name
        warnings.append(f"{label} overflow: {counted(overflows.total(), 'value')} became infinite, in {where}. {cure}")
    if narrowed := [o.entry.name for o in outputs if o.source.dtype is DType.F64 and o.entry.dtype is not DType.F64]:
        warnings.append(f"Rounded from fp64: {some(narrowed, 4)}.")
    return warnings
