"""What the tables from a trainer's own layout to Hugging Face's have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from ...catalog import Catalog, Tensor, views
from ...errors import ExportRefused
from ...wording import option, some
from .names import filled, numbers_of, template_of
from .rearranging import Rearrangement, rearranged

View = Callable[[Tensor], list[Tensor]]


class Rule(NamedTuple):
    """The templates of Hugging Face's saved names for one of the trainer's tensors. Without a view it is a rename."""

    names: tuple[str, ...]
    view: View | None = None


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int

    def split(self, fused: Tensor) -> list[Tensor]:
        """Query, key and value from rows that come in blocks: a key head's query heads, that head, its value head."""
        queries = self.heads // self.kv_heads * self.head_dim
        rest = fused.shape[1:]
        blocks = views.reshape(fused, (self.kv_heads, queries + 2 * self.head_dim, *rest))
        parts = views.split(blocks, [queries, self.head_dim, self.head_dim], 1)
        return [views.reshape(part, (-1, *rest)) for part in parts]


def in_layer(*names: str, view: View | None = None) -> Rule:
    return Rule(tuple(f"model.layers.#.{name}" for name in names), view)


def by_rules(catalog: Catalog, rules: Mapping[str, Rule], trainer: str) -> Catalog:
    """`rules` is keyed by templates of the trainer's names, and must have one for every tensor."""
    if unknown := [name for name in catalog.parameters if template_of(name) not in rules]:
        raise ExportRefused(
            f"No Hugging Face model that ckptsvc converts {trainer} to has a place for {some(unknown)}. Convert "
            f"without {option('to')} to get the tensors under {trainer}'s names.",
            "unmapped_tensors",
            option="to",
        )
    renames, changes = {}, []
    for name in catalog.parameters:
        templates, view = rules[template_of(name)]
        names = [filled(template, numbers_of(name)) for template in templates]
        if view is not None:
            changes.append(Rearrangement.to([name], names, partial(_of_the_first, view)))
        elif names:
            renames[name] = names[0]
    return rearranged(catalog, renames, changes)


def _of_the_first(view: View, tensors: list[Tensor]) -> list[Tensor]:
    return view(tensors[0])
