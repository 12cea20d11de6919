"""Which weight each LoRA layer changes, and how. The settings come from adapter_config.json, checked against shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import permutations, product
from typing import Any, NamedTuple

from ...catalog import Parameter, Tensor, views
from ...errors import ExportRefused
from ...wording import option, some
from ..base import Config
from ..formulas import LowRankSum, Renormalized, WeightedSum
from .layer_patterns import LayerPatterns
from .names import module_of

# Settings with which a layer is more than a weight and a product of two matrices.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "monteclora_config",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_MOST_TARGET_PARAMETERS = 5  # of one module

Layer = Mapping[str, Parameter]


class Update(NamedTuple):
    """`scale * left @ right` is added to the tensor `name`."""

    name: str
    left: Tensor
    right: Tensor
    scale: float
    magnitude: Tensor | None = None
    is_transposed: bool = False  # the weight is (in, out), as in an embedding or GPT-2's Conv1D

    def applied_to(self, weight: Tensor) -> Tensor:
        merged = LowRankSum(weight, self.left, self.right, self.scale).as_tensor()
        return (
            merged if self.magnitude is None else Renormalized(merged, self.magnitude, self.is_transposed).as_tensor()
        )


class BiasUpdate(NamedTuple):
    name: str
    bias: Tensor
    scale: float

    def applied_to(self, weight: Tensor) -> Tensor:
        return WeightedSum([weight, self.bias], [1, self.scale]).as_tensor()


class Settings:
    """An adapter_config.json."""

    def __init__(self, config: Config, outer: str) -> None:
        self.config, self._outer = config, outer
        self._patterns = LayerPatterns()
        method = str(config.get("peft_type", "LORA"))
        if method != "LORA" or (setting := next((key for key in _UNSUPPORTED if config.get(key)), None)):
            raise unsupported(
                f"The adapter's method is {method}" if method != "LORA" else f"The adapter uses {setting}"
            )

    @property
    def changes_the_base(self) -> bool:
        return str(self.config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE)

    def lists(self, setting: str, name: str) -> bool:
        """Whether the list under `setting` has this dotted name or an ending of it."""
        listed = self.config.get(setting) or ()
        return isinstance(listed, list) and any(f".{name}".endswith(f".{entry}") for entry in listed)

    def targets_everywhere(self, module: str) -> bool:
        """Whether `target_modules` lists this module, and no other setting may have left it out."""
        is_limited = any(self.config.get(key) not in (None, []) for key in ("layers_to_transform", "exclude_modules"))
        return not is_limited and self.lists("target_modules", module)

    def scale(self, name: str, rank: int) -> float:
        stated = self._for_layer(name, "rank_pattern", "r")
        if stated != rank:
            raise _wrong_config(f"gives {name} the rank {stated!r}, but its tensors have the rank {rank}")
        alpha = self._for_layer(name, "alpha_pattern", "lora_alpha")
        if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise _wrong_config(f"gives {name} the lora_alpha {alpha!r}, which is not a number")
        return float(alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank))

    def _for_layer(self, name: str, patterns: str, default: str) -> Any:
        by_pattern = self.config.get(patterns) or {}
        try:
            key = self._patterns.first_match(by_pattern, name.removeprefix(self._outer))
            return self.config.get(default) if key is None else by_pattern[key]
        except TimeoutError:
            raise unsupported(f"The adapter's {patterns} takes too long to match") from None
        except (ValueError, TypeError):
            raise _wrong_config(f"does not map regular expressions to numbers in its {patterns}") from None


def updates(
    layers: Mapping[str, Layer], weights: Mapping[str, Parameter], settings: Settings
) -> Iterator[Update | BiasUpdate]:
    by_module: dict[str, list[Layer]] = {}
    for name in sorted(layers, key=len, reverse=True):  # the innermost wrapper of a module comes first
        by_module.setdefault(module_of(name), []).append(layers[name])
    members: dict[str, list[str]] = {}
    for name in weights:
        members.setdefault(name.rpartition(".")[0], []).append(name)
    for module, wrappers in sorted(by_module.items()):
        for layer in wrappers:
            _require_complete(module, layer, settings)
        targeted = [name for name in members.get(module, ()) if settings.lists("target_parameters", name)]
        if len(wrappers) > 1 or any(len(weights[name].weight.shape) == 3 for name in targeted):
            yield from _parameter_updates(module, wrappers, {n: weights[n].weight for n in targeted}, settings)
        else:
            yield from _layer_updates(module, wrappers[0], next(iter(targeted), None), weights, settings)


def _layer_updates(
    module: str, layer: Layer, targeted: str | None, weights: Mapping[str, Parameter], settings: Settings
) -> Iterator[Update | BiasUpdate]:
    """A Linear, Conv1D, Embedding, convolution or MultiheadAttention, or one matrix among `target_parameters`."""
    name = targeted or next((n for n in (f"{module}.weight", f"{module}.in_proj_weight") if n in weights), None)
    if name is None:
        raise _misfit(f"The base model has no weight for the adapted layer {module}")
    a, b = (parameter.weight for parameter in _factors(layer))
    shape, rank = weights[name].weight.shape, a.shape[0]
    if "embedding_A" in layer:
        is_transposed = True
    elif shape == (b.shape[0],) * 2 == (a.shape[1],) * 2:
        is_transposed = not targeted and _is_conv1d(module, weights, settings)
    else:
        is_transposed = len(shape) == 2 and not targeted and shape[0] != b.shape[0]
    expected = (a.shape[1], b.shape[0]) if is_transposed else (b.shape[0], *a.shape[1:])
    if shape != expected or b.numel != b.shape[0] * rank:
        raise _misfit(f"{name} has the shape {list(shape)}, but its adapter has {list(a.shape)} and {list(b.shape)}")
    left, right = views.reshape(b, (1, -1, rank)), views.reshape(a, (1, rank, -1))
    if is_transposed:
        left, right = views.transpose(right, 1, 2), views.transpose(left, 1, 2)
    magnitude = layer["magnitude_vector"].weight if "magnitude_vector" in layer else None
    if magnitude is not None and magnitude.numel != b.shape[0]:
        raise _misfit(f"The DoRA magnitudes of {module} have the shape {list(magnitude.shape)}")
    scale = settings.scale(targeted or module, rank)
    yield Update(name, left, right, scale, magnitude, is_transposed)
    if "B.bias" in layer:
        bias, extra = weights.get(f"{module}.bias"), layer["B.bias"].weight
        if bias is None or bias.weight.shape != extra.shape:
            raise _misfit(f"The adapter of {module} has a bias (lora_bias), but the base layer has none to add it to")
        yield BiasUpdate(f"{module}.bias", extra, scale)


def _is_conv1d(module: str, weights: Mapping[str, Parameter], settings: Settings) -> bool:
    """Whether a square weight is (in, out). The config has one `fan_in_fan_out`, but PEFT sets it layer by layer.

    A Conv1D always has a bias. The length of a bias shows the layout of the neighbours that are not square.
    """
    if f"{module}.bias" not in weights:
        return False
    parent = module.rpartition(".")[0]
    for name, parameter in weights.items() if parent else ():
        shape = parameter.weight.shape
        if name.startswith(f"{parent}.") and name.endswith(".weight") and len(shape) == 2 and shape[0] != shape[1]:
            bias = weights.get(name.removesuffix("weight") + "bias")
            if bias and name.count(".") == module.count(".") + 1:
                return bias.weight.shape == shape[1:]
    return bool(settings.config.get("fan_in_fan_out")) and module.endswith(("c_proj", "c_attn", "c_fc", "q_attn"))


def _parameter_updates(
    module: str, wrappers: list[Layer], targets: Mapping[str, Tensor], settings: Settings
) -> Iterator[Update]:
    """Stacks of experts. The names tell neither which wrapper has which parameter, nor whether that is (in, out).

    The shapes decide. Where they allow two readings, PEFT's order does: it wraps `down_proj` last.
    """
    pairs = [[parameter.weight for parameter in _factors(layer)] for layer in wrappers]

    def fits(order: tuple[str, ...], is_transposed: bool) -> bool:
        shapes = [(a.shape[1], b.shape[0])[:: 1 if is_transposed else -1] for a, b in pairs]
        stacks = [targets[name].shape for name in order]
        return [stack[1:] for stack in stacks] == shapes and all(
            a.shape[0] == b.shape[1] and a.shape[0] % stack[0] == 0 for (a, b), stack in zip(pairs, stacks, strict=True)
        )

    can_fit = len(targets) == len(wrappers) <= _MOST_TARGET_PARAMETERS
    readings = [r for r in product(permutations(targets), (False, True)) if fits(*r)] if can_fit else []
    if len(readings) > 1:
        readings = [r for r in readings if r[0][-1].endswith("down_proj")] or readings
    if not readings:
        found = some(f"{name} {list(tensor.shape)}" for name, tensor in targets.items()) or "none"
        raise _misfit(f"The adapter of {module} does not fit the base model's target_parameters there ({found})")
    if len(readings) > 1:
        raise unsupported(f"The shapes of {some(targets)} allow more than one way to apply the adapter")
    ((order, is_transposed),) = readings
    for name, (a, b) in zip(order, pairs, strict=True):
        experts = targets[name].shape[0]
        rank = a.shape[0] // experts
        # A's rows go expert by expert, but B's columns go rank by rank.
        left = views.permute(views.reshape(b, (-1, rank, experts)), (2, 0, 1))
        right = views.reshape(a, (experts, rank, -1))
        if is_transposed:
            left, right = views.transpose(right, 1, 2), views.transpose(left, 1, 2)
        yield Update(name, left, right, settings.scale(name, rank))


def _factors(layer: Layer) -> list[Parameter]:
    return [layer[part] for part in ("A", "B", "embedding_A", "embedding_B") if part in layer]


def _require_complete(module: str, layer: Layer, settings: Settings) -> None:
    factors = _factors(layer)
    if len(factors) != 2 or any(len(p.weight.shape) < 2 or not p.weight.numel for p in factors):
        raise ExportRefused(
            f"The checkpoint does not hold both LoRA matrices of {module}. If the run used stage 3, give the step "
            "folder with its shards.",
            "weights_missing",
        )
    if ("magnitude_vector" in layer) != bool(settings.config.get("use_dora")):
        raise _wrong_config(f"does not agree with the tensors of {module} about use_dora")


def unsupported(cause: str) -> ExportRefused:
    return ExportRefused(
        f"{cause}, and ckptsvc cannot merge that. Export the adapter with {option('adapter', True)}, and call PEFT's "
        "merge_and_unload.",
        "adapter_unsupported",
        option="merge_lora",
    )


def _wrong_config(problem: str) -> ExportRefused:
    return ExportRefused(
        f"adapter_config.json {problem}. Give the folder with this run's own file as {option('assets_from')}.",
        "adapter_config_mismatch",
        option="assets_from",
    )


def _misfit(problem: str) -> ExportRefused:
    return ExportRefused(
        f"{problem}. Give the model that the run started from as {option('base')}.", "base_mismatch", option="base"
    )
