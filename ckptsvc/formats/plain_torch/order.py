"""The order of `named_parameters()` for a saved transformers model or PEFT adapter, whose files do not keep it."""

from __future__ import annotations

import re

from ...catalog import Catalog
from ...catalog.boxes import Shape
from ...transforms.architectures.order import parameter_order, possible_orders
from ...transforms.base import Config
from ..torchfile.positions import UnknownOrder, may_be_trained
from .tree import TorchOptimizer

Names = list[list[str | None]]
_ADAPTER = re.compile(r"base_model\.model\.(?P<module>.+?)(\.(?P<part>lora_\w+|base_layer))?(\.(?P<leaf>weight|bias))?")
_LORA_PARTS = (None, "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
_DOES_NOT_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def infer_names(optimizer: TorchOptimizer, live: Catalog, config: Config | None) -> Names:
    """Raises UnknownOrder unless the order is known and the states' shapes confirm it."""
    if all(map(_ADAPTER.fullmatch, live.parameters)):
        orders = _adapter_orders(list(live.parameters), config)
    elif order := parameter_order(live, config):
        orders = [order]
    elif live.format == "torch":  # a pickled state dict keeps its order
        orders = [[p.name for p in live.stored if may_be_trained(p.name, p.weight.dtype)]]
    else:
        lacking = "without a config.json beside it that is valid JSON and has a model_type"
        model = f"for the model type {config.get('model_type')!r}" if config else lacking
        raise UnknownOrder(f"it was saved by position, and the order of the parameters is not known {model}")
    answers, error = [], UnknownOrder("it was saved by position, and no known model has the adapter's modules")
    for order in orders:
        try:
            answers.append(_names(optimizer, {name: live.parameters[name].weight.shape for name in order}))
        except UnknownOrder as problem:
            error = problem
    if not answers:
        raise error
    if any(answer != answers[0] for answer in answers):
        raise UnknownOrder(
            "it was saved by position, and models with the adapter's modules differ in their order. Copy the base "
            "model's config.json beside the adapter"
        )
    return answers[0]


def _names(optimizer: TorchOptimizer, weights: dict[str, Shape]) -> Names:
    """The Trainer's first group has the parameters that decay, and its second the others."""
    groups: Names = [[name for name in weights if bool(_DOES_NOT_DECAY.search(name)) == rest] for rest in (False, True)]
    shapes = optimizer.shapes
    if shapes == [[weights[str(name)] for name in group] for group in groups]:
        return groups
    return optimizer.names_among(weights)


def _adapter_orders(names: list[str], config: Config | None) -> list[list[str]]:
    """An adapter's tensors follow the module that they adapt. A base layer's weight is saved, but not trained."""
    places = {}
    for match in filter(None, map(_ADAPTER.fullmatch, names)):
        part, leaf = match["part"], match["leaf"]
        if part in _LORA_PARTS or (part, leaf) == ("base_layer", "bias"):
            is_lora = part not in (None, "base_layer")
            owner = ".".join(filter(None, (match["module"], "weight" if is_lora else leaf)))
            places[match[0]] = owner, _LORA_PARTS.index(part) if is_lora else 0, leaf == "bias"
        elif part != "base_layer":
            return []
    orders = []
    for owners in possible_orders({owner for owner, _, _ in places.values()}, config):
        modules = {module: at for at, module in enumerate(dict.fromkeys(name.rpartition(".")[0] for name in owners))}
        keys = {name: (modules[owner.rpartition(".")[0]], *rest) for name, (owner, *rest) in places.items()}
        orders.append(sorted(places, key=keys.__getitem__))
    return orders
