"""Choosing tensors by name and state, from metadata alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..catalog import Catalog, Parameter, Tensor
from ..errors import NotFound
from ..patterns import matches, matching
from ..wording import how_to_list_names, option, some


@dataclass(frozen=True)
class Selection:
    """An empty `include` selects every name, and an empty `states` every state."""

    include: tuple[str, ...] = ()
    states: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, include: str | Iterable[str] = (), states: str | Iterable[str] = (), exclude: str | Iterable[str] = ()
    ) -> Selection:
        """A string in `states` may list several, separated by commas."""
        listed = [states] if isinstance(states, str) else states
        names = (name.strip() for text in listed for name in text.split(","))
        included, excluded = ((globs,) if isinstance(globs, str) else tuple(globs) for globs in (include, exclude))
        return cls(included, tuple(filter(None, names)), excluded)

    @property
    def is_partial(self) -> bool:
        return bool(self.include or self.states or self.exclude)

    def selects(self, name: str, *catalogs: Catalog) -> bool:
        if not (self.include or self.exclude):
            return True

        def is_matched(patterns: tuple[str, ...]) -> bool:
            return any(matches(name, pattern, *(c.parameters for c in catalogs)) for pattern in patterns)

        return (not self.include or is_matched(self.include)) and not is_matched(self.exclude)

    def tensors(self, parameter: Parameter) -> dict[str, Tensor]:
        tensors = parameter.tensors
        return {state: tensor for state, tensor in tensors.items() if state in self.states} if self.states else tensors

    def parameters(self, catalog: Catalog) -> dict[str, Parameter]:
        """Each parameter once, under its stored name unless only a tied name was asked for."""
        chosen: dict[str, tuple[str, Parameter]] = {}
        for name, parameter in catalog.parameters.items():
            if self.selects(name, catalog) and (name == parameter.name or parameter.name not in chosen):
                chosen[parameter.name] = name, parameter
        return dict(chosen.values())

    def warnings(self, *catalogs: Catalog) -> list[str]:
        given = {"include": self.include, "exclude": self.exclude}.items()
        return [f"{option(name, p)} matches no name." for name, globs in given for p in _unmatched(globs, catalogs)]

    def check(self, *catalogs: Catalog) -> None:
        """Raises if it selects nothing, or names an unknown state."""
        where, unmatched = " or ".join(catalog.path for catalog in catalogs), _unmatched(self.include, catalogs)
        if unmatched and len(unmatched) == len(self.include):
            raise NotFound(
                f"No name in {where} matches {some(map(repr, unmatched))}. A pattern must match the whole name, as "
                f"'*.mlp.*' does. {how_to_list_names()}",
                "parameter_not_found",
                option="include",
            )
        if self.exclude and not any(self.selects(name, *catalogs) for c in catalogs for name in c.parameters):
            raise NotFound(f"{option('exclude')} leaves no name of {where}.", "parameter_not_found", option="exclude")
        if self.states:
            chosen = (parameter for catalog in catalogs for parameter in self.parameters(catalog).values())
            known = dict.fromkeys(state for parameter in chosen for state in parameter.tensors)
            if unknown := [state for state in self.states if state not in known]:
                raise NotFound(
                    f"No chosen parameter of {where} has the state {some(map(repr, unknown))}. Choose from: "
                    f"{some(known)}.",
                    "state_not_found",
                    option="states",
                )


def _unmatched(patterns: Sequence[str], catalogs: Sequence[Catalog]) -> list[str]:
    return [pattern for pattern in patterns if not matching([pattern], *(c.parameters for c in catalogs))]
