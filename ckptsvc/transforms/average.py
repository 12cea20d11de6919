"""The weighted mean of several steps or models."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import replace

from ..catalog import Catalog, Parameter
from ..errors import ExportRefused
from ..wording import option, some
from .base import Context
from .cast import scaled_or_packed

AVERAGE_KEY = "ckptsvc.average"  # in an export's metadata: the source, step and weight of each term


def average(contexts: Sequence[Context]) -> Context:
    """`contexts` go from the oldest to the newest. The newest gives the config, the step and what is not a float."""
    newest = contexts[-1]
    if len(contexts) == 1:
        return newest
    for context in contexts:
        _require_unquantized(context)
    catalogs, weights = [context.source for context in contexts], newest.options.weights_of(len(contexts))
    config = next((context.configs.model for context in reversed(contexts) if context.configs.model), None)
    newest = newest.with_config(config)
    if any(catalog.parameters.keys() != newest.source.parameters.keys() for catalog in catalogs):
        from .architectures.translation import to_live  # some may have the names that save_pretrained writes

        catalogs = [to_live(context.source, context.configs.model or config) for context in contexts]
        newest = replace(newest, source=catalogs[-1]).with_config(catalogs[-1].config or config)
    ties = {name: p.name for catalog in catalogs for name, p in catalog.parameters.items() if name != p.name}
    for catalog in catalogs[:-1]:
        _require_same_tensors(catalog, newest.source, ties)

    means: dict[tuple[str, ...], Parameter] = {}  # by the stored name in each source, so that ties stay
    parameters = {}
    for name in sorted(newest.source.parameters, key=ties.__contains__):  # stored names before their aliases
        terms = [_find(catalog, name, ties) for catalog in catalogs]
        key = tuple(term.name for term in terms if term)
        if key not in means:
            means[key] = _mean(name, [term for term in terms if term], weights)
        parameters[name] = means[key]

    record = [
        {"source": catalog.path, "step": catalog.training.step, "weight": weight / math.fsum(weights)}
        for catalog, weight in zip(catalogs, weights, strict=True)
    ]
    warnings = [warning for catalog in catalogs for warning in catalog.warnings]
    if any(".lora_A." in name for name in parameters):
        warnings.append(
            "The mean of LoRA's factors is not the mean of the models that they give. For that, add "
            f"{option('merge_lora', True)}."
        )
    mean = replace(
        newest.source,
        parameters={name: parameters[name] for name in newest.source.parameters},
        groups=newest.source.groups if newest.options.trainable_only or newest.options.adapter else (),
        missing={name: reason for catalog in catalogs for name, reason in catalog.missing.items()},
        warnings=tuple(dict.fromkeys(warnings)),
        metadata={AVERAGE_KEY: json.dumps(record)},
    )
    return replace(newest, source=mean)


def _mean(name: str, terms: Sequence[Parameter], weights: Sequence[float]) -> Parameter:
    from .formulas import WeightedSum

    # A weight of 0 must leave a source out, even where that holds an infinity.
    used = [(term.weight, weight) for term, weight in zip(terms, weights, strict=True) if weight]
    tensor = terms[-1].weight
    if tensor.dtype.is_float:
        tensor = used[0][0]
        if any(other is not tensor for other, _ in used):  # what `base` filled in is the same tensor in all
            tensor = WeightedSum(
                [term for term, _ in used], [weight for _, weight in used], math.fsum(weights)
            ).as_tensor()
    return Parameter(name, terms[-1].kind, tensor, fixed_dtype=terms[-1].fixed_dtype)


def _find(catalog: Catalog, name: str, ties: dict[str, str]) -> Parameter | None:
    """save_pretrained leaves out a tied name, so another source's tie says where its values are."""
    return catalog.parameters.get(name) or catalog.parameters.get(ties.get(name, name))


def _require_same_tensors(one: Catalog, other: Catalog, ties: dict[str, str]) -> None:
    for having, lacking in ((one, other), (other, one)):
        if names := [name for name in having.parameters if _find(lacking, name, ties) is None]:
            raise ExportRefused(
                f"{having.path} has {some(names, 3)}, which {lacking.path} lacks. Only models with the same tensors "
                "can be averaged.",
                "sources_differ",
            )
    for name, parameter in other.parameters.items():
        a, b = (_find(one, name, ties) or parameter).weight, parameter.weight
        if a.shape != b.shape or a.dtype.is_float != b.dtype.is_float:
            raise ExportRefused(
                f"{name} is {a.dtype.full_name} {list(a.shape)} in {one.path}, and {b.dtype.full_name} {list(b.shape)} "
                f"in {other.path}. Only models of the same shapes can be averaged.",
                "sources_differ",
            )


def _require_unquantized(context: Context) -> None:
    if found := scaled_or_packed(context.source, context.configs.model):
        raise ExportRefused(
            f"{context.source.path} has quantized weights, such as {found[0].name}, and the mean of their codes is not "
            f"the mean of the weights. For FP8, add {option('dequantize', True)}.",
            "quantization_unsupported",
            option="dequantize",
        )
