"""Finding tied weights that a checkpoint stores twice, as FSDP's do. `save_pretrained` writes them once."""

from __future__ import annotations

from dataclasses import replace

from ..catalog import Catalog, Tensor
from ..options import ExportOptions
from ..reading import TensorReader
from ..storage import Store
from ..transforms import Configs

_BLOCK = 1 << 20  # elements


def with_proven_ties(store: Store, catalog: Catalog, options: ExportOptions, configs: Configs) -> Catalog:
    """Marks as tied the pairs that the config ties and that are equal in every element."""
    if options.to != "hf" or configs.model is None:
        return catalog
    from ..transforms.architectures.translation import names_tied_by

    parameters = dict(catalog.parameters)
    with store.reader() as reader:
        for names in names_tied_by(configs.model, catalog.parameters):
            kept, other = sorted((parameters[name] for name in names), key=lambda parameter: not parameter.states)
            if kept.name != other.name and _equal(kept.weight, other.weight, TensorReader(reader)):
                parameters = {name: kept if p.name == other.name else p for name, p in parameters.items()}
    return replace(catalog, parameters=parameters)


def _equal(first: Tensor, second: Tensor, reader: TensorReader) -> bool:
    """Samples would not do: a trained embedding may differ from the output layer in a few rows alone."""
    if first.shape != second.shape:
        return False
    dtype = max(first.dtype, second.dtype, key=lambda dtype: dtype.size)
    blocks = ((start, min(first.numel, start + _BLOCK)) for start in range(0, first.numel, _BLOCK))
    return all(reader.read(first, *block, dtype) == reader.read(second, *block, dtype) for block in blocks)
