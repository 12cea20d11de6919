"""Applying one change of names and layouts to a model's weights and to their optimizer states."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...catalog import Catalog, Parameter, Tensor
from ...errors import ExportRefused
from ...wording import option, some


class Rearrangement(NamedTuple):
    sources: Sequence[str]
    view: Callable[[list[Tensor]], list[Tensor]]  # raises ValueError if the shapes do not fit
    names: Callable[[int], Sequence[str]]  # of the results, given how many there are

    @classmethod
    def to(
        cls, sources: Sequence[str], names: Sequence[str], view: Callable[[list[Tensor]], list[Tensor]]
    ) -> Rearrangement:
        return cls(sources, view, lambda _: names)


def rearranged(catalog: Catalog, renames: Mapping[str, str], changes: Iterable[Rearrangement] = ()) -> Catalog:
    """Names that are in neither `renames` nor `changes` are dropped. The order of the rest is kept."""
    change_of = {source: change for change in changes for source in change.sources}
    if len(renames) == len(catalog.parameters) and all(old == new for old, new in renames.items()):
        return catalog
    entries: list[tuple[str, str, Parameter]] = []  # the old name, the new name and the parameter
    results: dict[str, list[Parameter]] = {}  # by old stored name
    problem = catalog.optimizer_problem
    for old, parameter in catalog.parameters.items():
        if old in renames:
            if parameter.name not in results:
                stored_as = renames.get(parameter.name, renames[old])
                results[parameter.name] = [
                    parameter if stored_as == old == parameter.name else replace(parameter, name=stored_as)
                ]
            entries.append((old, renames[old], results[parameter.name][0]))
        elif old in change_of and old not in results:
            change = change_of[old]
            made, own_problem = _apply(change, [catalog.parameters[source] for source in change.sources])
            problem = problem or own_problem
            results |= dict.fromkeys(change.sources, made)
            entries += ((old, result.name, result) for result in made)
    parameters = {new: parameter for _, new, parameter in entries}
    if len(parameters) < len(entries):
        _refuse_collision(entries)
    groups = (
        replace(group, order=tuple(dict.fromkeys(p.name for old in group.order for p in results.get(old, ()))))
        for group in catalog.groups
    )
    return replace(catalog, parameters=parameters, groups=tuple(groups), optimizer_problem=problem)


def _refuse_collision(entries: Iterable[tuple[str, str, Parameter]]) -> None:
    old_names: dict[str, str] = {}
    for old, new, _ in entries:
        if old_names.setdefault(new, old) != old:
            raise ExportRefused(
                f"{old_names[new]} and {old} would both be {new}. Leave one out with {option('exclude')}.",
                "name_collision",
                option="exclude",
            )


def _apply(change: Rearrangement, sources: Sequence[Parameter]) -> tuple[list[Parameter], str | None]:
    """The new parameters, and why their optimizer state is left out, if it is."""
    first, listed = sources[0], some(change.sources, 3)
    try:
        weights = change.view([source.weight for source in sources])
        names = change.names(len(weights))
        if len(names) != len(weights):
            raise ValueError(f"It gives {len(weights)} tensors, not {len(names)}.")
    except ValueError as error:
        raise ExportRefused(
            f"{listed} cannot be brought into the other layout. {error} Check that config.json is this model's.",
            "layout_mismatch",
        ) from None
    problem = None
    if any(state.shape != source.weight.shape for source in sources for state in source.states.values()):
        problem = f"the optimizer state of {listed} has other shapes than the weight, so it cannot follow its layout"
    elif any(_optimizer_settings(source) != _optimizer_settings(first) for source in sources):
        problem = f"{listed} become one tensor, but the optimizer has different settings or states for them"
    states = {} if problem else {name: change.view([s.states[name] for s in sources]) for name in first.states}
    copies = [source.working_copy for source in sources if source.working_copy is not None]
    copies = change.view(copies) if len(copies) == len(sources) else []
    fixed_dtype = next((source.fixed_dtype for source in sources if source.fixed_dtype), None)
    made = [
        Parameter(
            name,
            first.kind,
            weights[at],
            {state: tensors[at] for state, tensors in states.items()},
            first.scalars,
            first.group,
            copies[at] if copies else None,
            trained_in_fp32=first.trained_in_fp32,
            fixed_dtype=fixed_dtype,
        )
        for at, name in enumerate(names)
    ]
    return made, problem


def _optimizer_settings(parameter: Parameter) -> object:
    return parameter.group, parameter.scalars, {name: state.dtype for name, state in parameter.states.items()}
