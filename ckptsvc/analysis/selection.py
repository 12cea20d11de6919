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

    @classmethod
    def of(cls, include: str | Iterable[str] = (), states: str | Iterable[str] = ()) -> Selection:
        """A string in `states` may list several, separated by commas."""
        listed = [states] if isinstance(states, str) else states
        names = (name.strip() for text in listed for name in text.split(","))
        return cls((include,) if isinstance(include, str) else tuple(include), tuple(filter(None, names)))

    @property
    def is_partial(self) -> bool:
        return bool(self.include or self.states)

    def selects(self, name: str, *catalogs: Catalog) -> bool:
        return not self.include or any(matches(name, p, *(c.parameters for c in catalogs)) for p in self.include)

    def tensors(self, parameter: Parameter) -> dict[str, Tensor]:
        return {state: tensor for state, tensor in parameter.tensors.items() if not self.states or state in self.states}

    def parameters(self, catalog: Catalog) -> dict[str, Parameter]:
        """Each parameter once, under its stored name unless only a tied name was asked for."""
        chosen: dict[str, tuple[str, Parameter]] = {}
        for name, parameter in catalog.parameters.items():
            if self.selects(name, catalog) and (name == parameter.name or parameter.name not in chosen):
                chosen[parameter.name] = name, parameter
        return dict(chosen.values())

    def warnings(self, *catalogs: Catalog) -> list[str]:
        return [f"{option('include', pattern)} matches no name." for pattern in self._unmatched(catalogs)]

    def check(self, *catalogs: Catalog) -> None:
        """Raises if it selects nothing, or names an unknown state."""
        where, unmatched = " or ".join(catalog.path for catalog in catalogs), self._unmatched(catalogs)
        if unmatched and len(unmatched) == len(self.include):
            raise NotFound(
                f"No name in {where} matches {some(map(repr, unmatched))}. A pattern must match the whole name, as "
                f"'*.mlp.*' does. {how_to_list_names()}",
                "parameter_not_found",
                option="include",
            )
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

    def _unmatched(self, catalogs: Sequence[Catalog]) -> list[str]:
        return [pattern for pattern in self.include if not matching([pattern], *(c.parameters for c in catalogs))]
