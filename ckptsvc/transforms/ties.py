"""An export stores a tied weight under each of its names, and its optimizer state once."""

from __future__ import annotations

from dataclasses import replace

from ..catalog import Catalog
from ..errors import ExportRefused
from ..reading import TensorReader
from ..reading.samples import samples_equal


def with_copies_tied(catalog: Catalog, reader: TensorReader) -> Catalog:
    """Make the trained copies one parameter again, as they are for the optimizer. Reads a sample of each."""
    if catalog.format != "safetensors":
        return catalog
    # The reader gives a copy the very dict of states that its original has. A group lists only the originals.
    listed = (catalog.parameters[name] for group in catalog.groups for name in group.order)
    originals = {id(parameter.states): parameter for parameter in listed}
    parameters = dict(catalog.parameters)
    for name, parameter in catalog.parameters.items():
        if parameter.group is not None:
            parameters[name] = original = originals.get(id(parameter.states), parameter)
            if original is not parameter and not samples_equal([original.weight, parameter.weight], reader):
                raise ExportRefused(
                    f"{catalog.path} lists {name} as tied to {original.name}, but their values differ, and there is "
                    "one optimizer state for both. Export it again from the run.",
                    "optimizer_unavailable",
                )
    return replace(catalog, parameters=parameters)
