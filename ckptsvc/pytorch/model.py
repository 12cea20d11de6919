"""Matching the tensors of a live model to a catalog's, before anything is changed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import nn

from ..catalog import Catalog, Parameter
from ..catalog.wrappers import NameIndex, absent_bases
from ..errors import ExportRefused, ModelMismatch, Unsupported
from ..reading import TensorReader
from ..reading.samples import samples_equal
from ..transforms.architectures.translation import to_live
from ..wording import some


@dataclass
class LiveTensor:
    tensor: torch.Tensor
    names: list[str]  # more than one if it is tied
    is_computed: bool  # a hook made it for the state dict, so only `load_state_dict` can pass it to the model


@dataclass
class Match:
    catalog: Catalog
    pairs: list[tuple[LiveTensor, Parameter]] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # the model has them, and the checkpoint does not
    never_saved: list[str] = field(default_factory=list)  # frozen weights that the run left out on purpose
    unexpected: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)

    def require_fit(self, strict: bool) -> None:
        found = {"Cannot be loaded": self.conflicts}
        if strict or self.conflicts or not self.pairs:
            found |= {"Missing from the checkpoint": self.missing, "Not in the model": self.unexpected}
        if details := " ".join(f"{kind}: {some(names, 8)}." for kind, names in found.items() if names):
            is_partial = self.pairs and not self.conflicts
            advice = "To load the rest, pass strict=False." if is_partial else "Build the model as it was saved."
            raise ModelMismatch(
                f"{self.catalog.path} does not fit the model, and nothing was loaded. {details} {advice}"
            )


def live_tensors(model: nn.Module) -> list[LiveTensor]:
    if any(
        hasattr(p, "_is_flat_param") or hasattr(p, "_fsdp_flattened") or hasattr(p, "ds_id") for p in model.parameters()
    ):
        raise Unsupported(
            "The parameters of this model are parts of flat buffers, as under FSDP1 or ZeRO stage 3. Load the model "
            "before wrapping it, or write a checkpoint for its trainer with ckptsvc.reshard."
        )
    state_dict = model.state_dict(keep_vars=True)  # first, because FSDP2 swaps its sharded parameters back in here
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    tensors: dict[int, LiveTensor] = {}
    for name, tensor in state_dict.items():
        if isinstance(tensor, torch.Tensor):
            tensors.setdefault(id(tensor), LiveTensor(tensor, [], id(tensor) not in own)).names.append(name)
    if on_meta := [live.names[0] for live in tensors.values() if live.tensor.is_meta]:
        raise ModelMismatch(
            f"The model has tensors on the meta device, which hold no values: {some(on_meta, 3)}. Call "
            "model.to_empty(device=...) first, and initialise the buffers that are not in its state dict."
        )
    return list(tensors.values())


def in_layout_of(model: nn.Module, names: Collection[str], catalog: Catalog) -> Catalog:
    """For a transformers model with these state dict names: a catalog in its layout, if that fits it better."""

    def count_found(candidate: Catalog) -> int:
        return sum(map(bool, map(NameIndex(candidate.parameters).find, names)))

    configs = (getattr(module, "config", None) for module in model.modules())
    config = next((config for config in configs if hasattr(config, "model_type") and hasattr(config, "to_dict")), None)
    if config is None or (found := count_found(catalog)) == len(names):
        return catalog
    try:
        live = to_live(catalog, config.to_dict())
    except ExportRefused:
        if not found:
            raise
        return catalog  # the comparison with the model says more than why another layout does not fit
    return live if count_found(live) > found else catalog


def match_model(catalog: Catalog, tensors: list[LiveTensor], reader: TensorReader) -> Match:
    """Names are compared without the parts that wrappers such as DDP and torch.compile add."""
    match, index, not_stored = Match(catalog), NameIndex(catalog.parameters), NameIndex(catalog.missing)
    is_adapter = any(absent_bases(catalog.parameters))
    claimed: dict[str, LiveTensor] = {}
    used: set[str] = set()
    for live in tensors:
        names = [found for name in live.names if (found := index.find(name))]
        saved = sorted((catalog.parameters[name] for name in names), key=lambda parameter: parameter.group is None)
        used.update(parameter.name for parameter in saved)
        name, shape = live.names[0], tuple(live.tensor.shape)
        if not saved:
            left_out = not live.tensor.requires_grad and (is_adapter or any(map(not_stored.find, live.names)))
            (match.never_saved if left_out else match.missing).append(name)
        elif (rival := claimed.setdefault(names[0], live)) is not live:
            match.conflicts.append(f"{rival.names[0]} and {name} (both match {names[0]})")
        elif saved[0].weight.shape != shape and not name.endswith("_extra_state"):
            match.conflicts.append(f"{name} ({list(saved[0].weight.shape)} saved, {list(shape)} in the model)")
        elif _is_quantized_differently(saved[0], live.tensor):
            match.conflicts.append(
                f"{name} ({saved[0].weight.dtype.full_name} saved, {live.tensor.dtype} in the model)"
            )
        elif len({p.name for p in saved}) > 1 and not samples_equal([p.weight for p in saved], reader):
            match.conflicts.append(f"{' and '.join(names)} (tied in the model, but saved with different values)")
        else:
            match.pairs.append((live, saved[0]))
    match.unexpected = [parameter.name for parameter in catalog.stored if parameter.name not in used]
    return match


def _is_quantized_differently(saved: Parameter, tensor: torch.Tensor) -> bool:
    """One-byte codes mean nothing without their scales, so a weight is never cast from them or to them."""
    sizes = (saved.weight.dtype.size, tensor.dtype.itemsize)
    return isinstance(tensor, nn.Parameter) and min(sizes) == 1 < max(sizes)
