"""The steps between reading a checkpoint and planning its export.

A transform is a pure function from a catalog to a catalog. It does no I/O, and returns its input if the options do not
ask for it. To add one, write a module here, list its function in `TRANSFORMS`, and declare its option in options.py.
"""

from collections.abc import Callable

from ..catalog import Catalog
from .adapter import adapter
from .base import Configs, Context
from .cast import cast
from .rename import rename
from .select import select

__all__ = ["Configs", "Context", "transform"]

# In the order in which they run. The first two take patterns, which match the checkpoint's own names. `cast` comes
# before `select` because it must see the whole model to tell which tensors are quantized.
TRANSFORMS: tuple[Callable[[Catalog, Context], Catalog], ...] = (cast, select, adapter, rename)


def transform(context: Context) -> Catalog:
    """The catalog of what the export holds."""
    catalog = context.source
    for step in TRANSFORMS:
        catalog = step(catalog, context)
    return catalog
