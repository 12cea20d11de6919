"""Turn block-scaled FP8 weights, as DeepSeek and Qwen publish them, into ordinary floats."""

from __future__ import annotations

from dataclasses import replace

from ..catalog import Catalog, DType, Parameter, Tensor
from ..errors import ExportRefused
from ..wording import option, some
from .base import Config, Context, with_names, with_warnings
from .cast import quantized, scaled_or_packed

QUANTIZATION = "quantization_config"
_SCALES = "_scale_inv"  # despite the name, the codes are multiplied by it
_ACTIVATION_SCALES = ("activation_scale", "input_scale", "gate_up_proj_activation_scale", "down_proj_activation_scale")
_USUAL_BLOCK = 128


def dequantize(context: Context) -> Context:
    if not context.options.dequantize:
        return context
    if not scaled_or_packed(context.source, context.configs.model):
        warning = f"{option('dequantize', True)} changes nothing: {context.source.path} has no quantized weights."
        return replace(context, source=with_warnings(context.source, [warning]))
    return dequantized(context, f"Leave out {option('dequantize', True)} to copy them as they are.", "dequantize")


def dequantized(context: Context, advice: str, culprit: str) -> Context:
    """Refuses a model with any other kind of quantized weights, giving `advice` and the option `culprit`."""
    catalog, config = context.source, context.configs.model
    if not (before := scaled_or_packed(catalog, config)):
        return context
    pairs = {p.name: p for p in before if is_block_scaled(catalog, p)}
    modules = {name.rpartition(".")[0] for name in pairs}
    dropped = {name + _SCALES for name in pairs} | {f"{m}.{last}" for m in modules for last in _ACTIVATION_SCALES}
    single_scales = {p.name for p in quantized(catalog, config) if p.weight.numel == 1 and p.weight.dtype.size > 1}
    dropped |= single_scales  # of the activations or the KV cache
    if others := [p.name for p in before if p.name not in pairs and p.name not in dropped]:
        raise ExportRefused(
            f"{catalog.path} has quantized weights that ckptsvc cannot dequantize: {some(others, 3)}. It knows only "
            f"FP8 with a weight{_SCALES} for each weight. {advice}",
            "quantization_unsupported",
            option=culprit,
        )
    from .formulas import BlockScaled

    changed = {}
    for name, parameter in pairs.items():
        codes, scales = parameter.weight, catalog.parameters[name + _SCALES].weight
        weight = BlockScaled(codes, scales, _block_shape(name, codes, scales, config or {})).as_tensor()
        changed[name] = replace(parameter, weight=weight, fixed_dtype=None, working_copy=None)
    catalog = with_names(catalog, {name: name for name in catalog.parameters if name not in dropped})
    parameters = {name: changed.get(parameter.name, parameter) for name, parameter in catalog.parameters.items()}
    return replace(context, source=replace(catalog, parameters=parameters)).with_config(without_quantization(config))


def is_block_scaled(catalog: Catalog, parameter: Parameter) -> bool:
    codes, scales = parameter.weight, catalog.parameters.get(parameter.name + _SCALES)
    is_fp8 = codes.dtype.is_float and codes.dtype.size == 1 and codes.dtype is not DType.F8_E8M0
    return is_fp8 and len(codes.shape) > 1 and codes.numel > 0 and scales is not None and scales.weight.dtype.is_float


def without_quantization(config: Config | None) -> Config | None:
    """With it, from_pretrained would look for the scales."""
    return config and {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != QUANTIZATION
    }


def _block_shape(name: str, codes: Tensor, scales: Tensor, config: Config) -> tuple[int, int]:
    """From the config. Without one, a block is 128 wide or divides the weight evenly, and the shapes must say which."""
    sizes, stack = codes.shape[-2:], codes.shape[:-2]
    if scales.shape in (stack, (*stack, 1, 1)) or (not stack and scales.numel == 1):
        return sizes[0], sizes[1]
    settings = config.get(QUANTIZATION)
    stated = settings.get("weight_block_size") if isinstance(settings, dict) else None
    is_stated = isinstance(stated, list) and len(stated) == 2 and all(type(n) is int and n > 0 for n in stated)
    block = []
    if len(scales.shape) == len(codes.shape) and scales.shape[:-2] == stack and scales.numel:
        for dim, (size, count) in enumerate(zip(sizes, scales.shape[-2:], strict=True)):
            options = [stated[dim]] if is_stated and stated else [_USUAL_BLOCK, *[size // count] * (size % count == 0)]
            fitting = {min(length, size) for length in options if -(-size // length) == count}
            block += list(fitting) if len(fitting) == 1 else []
    if len(block) < 2:
        cause = f"do not fit the weight_block_size {stated}" if is_stated else "do not tell the size of a block"
        raise ExportRefused(
            f"The shapes of {name}, {list(codes.shape)}, and of its scales, {list(scales.shape)}, {cause}. Give the "
            f"folder with the model's own config.json as {option('assets_from')}.",
            "quantization_unsupported",
            option="assets_from",
        )
    return block[0], block[1]
