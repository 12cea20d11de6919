"""Verifying a step that opens: every checksum and every value."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from ..catalog import Catalog, Checksums, Extent, Parameter, Tensor
from ..errors import DamagedCheckpoint
from ..formats import Source, UnusedData, damaged_optimizer_file, format_of, placeholder_files
from ..progress import Progress
from ..storage import File, Store, relative_to_step
from ..transforms.cast import is_packed
from ..wording import counted, some
from .findings import WORKING_COPY, Finding, Verification, findings_of, verdict_of
from .scan import Mismatch, Scan
from .value_checks import ValueCheck, ValueFindings

_ADVICE = "Copy it again from where it was saved, or use another step."
_MOST_UNUSED_AT_ONCE = 4096  # checksums and tensors


def verify_source(store: Store, source: Source, progress: Progress | None = None) -> Verification:
    """Damage is returned as findings. Raises only if a file changes while it is read, or cannot be accessed."""
    catalog = source.catalog
    covered = _checksums_of_tensors(catalog)
    scan, values = Scan(store, covered, progress), ValueFindings(catalog.path)
    findings: list[Finding] = []
    tensor_count = unused_bytes = 0
    try:
        for check, tallies in scan.run_in_source_order(lambda: _value_checks(catalog)):
            values.add(check, tallies)
            tensor_count += 1
        findings += _checksum_findings(catalog, scan.finish_all())
        unused_bytes = _check_unused(
            store, format_of(catalog).unused_data(store, catalog, covered), catalog.path, findings, values
        )
    except DamagedCheckpoint as error:
        if error.code == "checkpoint_changed":
            raise
        findings += findings_of(error, [catalog.path])
    for damage in damaged_optimizer_file(store, catalog):
        findings += findings_of(damage, [catalog.path])
    findings += [*values.all(), *_non_finite_scalars(catalog), *_warnings(store, source)]
    return Verification(
        path=catalog.path,
        chosen=source.chosen,
        step=catalog.training.step,
        verdict=verdict_of(findings),
        findings=findings,
        tensor_count=tensor_count,
        checked_bytes=scan.verifier.checked_bytes + unused_bytes,
        unchecked_bytes=scan.verifier.unchecked_bytes,
    )


def _value_checks(catalog: Catalog) -> Iterator[ValueCheck]:
    for parameter in catalog.stored:
        yield from ValueCheck.all_of(parameter, is_packed(parameter, catalog))


def _check_unused(
    store: Store,
    unused: Iterable[UnusedData | DamagedCheckpoint],
    folder: str,
    findings: list[Finding],
    values: ValueFindings,
) -> int:
    """Add the findings for data that is not in the catalog. Returns the number of bytes checked."""
    checked = 0
    for together in _in_groups(unused):
        findings += (
            f for found in together if isinstance(found, DamagedCheckpoint) for f in findings_of(found, [folder])
        )
        files = [found for found in together if not isinstance(found, DamagedCheckpoint)]
        scan = Scan(store, {found.file: found.checksums for found in files})
        floats = [tensor for found in files for tensor in found.floats]
        checks = [
            ValueCheck(Parameter("", "unknown", tensor), keys[-1] if keys else "", tensor, (), None)
            for keys, tensor, _ in floats
        ]
        for (_, tallies), unused_tensor in zip(scan.run(checks.__iter__), floats, strict=True):
            values.add_unused(unused_tensor, tallies)
        findings += (_checksum_finding(mismatch, folder, [], []) for mismatch in scan.finish_all())
        checked += scan.verifier.checked_bytes + sum(found.checked_bytes for found in files)
    return checked


def _in_groups(unused: Iterable[UnusedData | DamagedCheckpoint]) -> Iterator[list[UnusedData | DamagedCheckpoint]]:
    """Files are checked many at a time, so that a bucket is not asked for one after another."""
    group: list[UnusedData | DamagedCheckpoint] = []
    files: set[File] = set()
    size = 0
    for found in unused:
        if group and (isinstance(found, DamagedCheckpoint) or found.file in files or size > _MOST_UNUSED_AT_ONCE):
            yield group
            group, files, size = [], set(), 0
        group.append(found)
        if not isinstance(found, DamagedCheckpoint):
            files.add(found.file)
            size += len(found.checksums) + len(found.floats)
    if group:
        yield group


def _checksum_findings(catalog: Catalog, mismatches: Sequence[Mismatch]) -> Iterator[Finding]:
    """A checksum cannot tell which byte is wrong, so each finding names every tensor in its extent."""
    under: dict[tuple[File, Extent], tuple[list[str], list[str]]] = {(m.file, m.extent): ([], []) for m in mismatches}
    files = {mismatch.file for mismatch in mismatches}
    for name, state, tensor in _stored_tensors(catalog) if mismatches else ():
        for place in _extents_under(catalog, tensor, files):
            names, states = under.get(place, ([], []))
            if names[-1:] != [name]:  # a parameter's tensors come one after another
                names.append(name)
            if state not in states:
                states.append(state)
    return (
        _checksum_finding(mismatch, catalog.path, *under[mismatch.file, mismatch.extent]) for mismatch in mismatches
    )


def _checksum_finding(mismatch: Mismatch, step: str, names: list[str], states: list[str]) -> Finding:
    holds = f"They belong to {some(names, 4)} ({some(states)})" if names else "No export uses them, but a resume may"
    return Finding(
        "fault",
        "checksum_mismatch",
        f"{mismatch}. {holds}. {_ADVICE}",
        parameter=names[0] if len(names) == 1 else None,
        state=states[0] if len(states) == 1 else None,
        rank=mismatch.file.rank,
        file=relative_to_step(mismatch.file.path, step),
        suspects=names,
    )


def _checksums_of_tensors(catalog: Catalog) -> Mapping[File, Checksums]:
    """The catalog's checksums, without those that the format should check as unused data.

    Stage 0 state is matched to names by its values, so state with a NaN can have a checksum but no name.
    """
    if catalog.training.stage != 0 and not catalog.optimizer_problem:
        return catalog.checksums
    reached: dict[File, set[Extent]] = {
        file: set() for file in catalog.checksums if format_of(catalog).may_hold_unused_data(file)
    }
    for _, _, tensor in _stored_tensors(catalog):
        for file, extent in _extents_under(catalog, tensor, reached):
            reached[file].add(extent)
    return {**catalog.checksums, **{file: Checksums(extents) for file, extents in reached.items()}}


def _extents_under(catalog: Catalog, tensor: Tensor, files: Container[File]) -> Iterator[tuple[File, Extent]]:
    for fragment in (fragment for fragment in tensor.fragments() if fragment.file in files):
        checksums = catalog.checksums[fragment.file]
        if fragment.strides is None:
            start, size = fragment.offset, (fragment.stop - fragment.start) * tensor.dtype.size
        else:
            first = fragment.box.position(fragment.start, tensor.shape) if fragment.box else fragment.start
            start, size = tensor.locate(first)[1], 1
        yield from ((fragment.file, checksums[index]) for index in checksums.touching(start, start + size))


def _stored_tensors(catalog: Catalog) -> Iterator[tuple[str, str, Tensor]]:
    for parameter in catalog.stored:
        yield from ((parameter.name, state, tensor) for state, tensor in parameter.tensors.items())
        yield from ((parameter.name, state, copy) for state, copies in parameter.replicas.items() for copy in copies)
        if parameter.working_copy is not None:
            yield parameter.name, WORKING_COPY, parameter.working_copy


def _non_finite_scalars(catalog: Catalog) -> Iterator[Finding]:
    """The catalog holds JSON values, so a non-finite float is the string "nan", "inf" or "-inf"."""
    for parameter in catalog.stored:
        for state, value in parameter.scalars.items():
            if (text := str(value)) in ("nan", "inf", "-inf"):
                message = f"The optimizer's {state} of {parameter.name} is {text}."
                yield Finding("fault", text.lstrip("-"), message, parameter.name, state, 1, 0, [])


def _warnings(store: Store, source: Source) -> Iterator[Finding]:
    catalog = source.catalog
    yield from (Finding("warning", "metadata", warning) for warning in catalog.warnings)
    if catalog.missing:
        message = f"The trainer never stored {counted(len(catalog.missing), 'weight')}: {some(catalog.missing, 4)}."
        yield Finding("warning", "weights_not_stored", message, count=len(catalog.missing))
    if catalog.optimizer_problem:
        message = f"Not all of the optimizer's values could be examined: {catalog.optimizer_problem}."
        yield Finding("warning", "optimizer_unavailable", message)
    for file, names in placeholder_files(store, source.catalog, source.asset_dirs):
        empty = f"{counted(len(names), 'tensor')} with no values: {some(names, 3)}" if names else "no tensors"
        message = f"{file} is an empty placeholder: it has {empty}. The real weights are in the shards: convert those."
        yield Finding("warning", "hollow_file", message, count=len(names), file=file.name)
