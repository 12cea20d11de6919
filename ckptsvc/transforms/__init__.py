"""The steps between reading a checkpoint and planning its export.

A transform is a pure function from a catalog to a catalog. It does no I/O, and returns its input if the options do not
ask for it. To add one, write a module here, list its function in `TRANSFORMS`, and declare its option in options.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..catalog import Catalog
from .base import Configs, Context
from .cast import cast, keep_fp32
from .hf import hf
from .rename import rename
from .select import select

__all__ = ["Configs", "Context", "combine", "transform"]


def _adapter(catalog: Catalog, context: Context) -> Catalog:
    if not context.options.adapter:
        return catalog
    from .adapter import adapter

    return adapter(catalog, context)


# In the order in which they run. The patterns of `keep_fp32` and `select` match the checkpoint's own names. `cast`
# comes before `select` because it must see the whole model to tell which tensors are quantized.
TRANSFORMS: tuple[Callable[[Catalog, Context], Catalog], ...] = (cast, keep_fp32, select, _adapter, rename, hf)


def combine(steps: Sequence[Context], base: Context | None) -> Context:
    """One model and its config from several inputs, before `transform`. Its new tensors are computed as they are read.

    Each step is merged before the steps are averaged, because a product of means is not the mean of the products.
    """
    from .average import average
    from .dequantize import dequantize
    from .lora import fill_and_merge

    def with_dtypes(context: Context) -> Context:
        return replace(context, source=cast(context.source, context))

    base = base and with_dtypes(base)
    return average([fill_and_merge(dequantize(replace(with_dtypes(step), base=base))) for step in steps])


def transform(context: Context) -> Catalog:
    """The catalog of what the export holds."""
    catalog = context.source
    for step in TRANSFORMS:
        catalog = step(catalog, context)
    return catalog
