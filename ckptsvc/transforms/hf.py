"""`to="hf"`: give the model as `save_pretrained` would write it."""

from __future__ import annotations

from ..catalog import Catalog
from .base import Context


def hf(catalog: Catalog, context: Context) -> Catalog:
    if context.options.to != "hf" or context.options.adapter:  # an adapter export is already what PEFT saves
        return catalog
    from .architectures.saving import as_saved

    return as_saved(catalog, context)
