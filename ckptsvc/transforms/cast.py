"""Decide the dtype that each weight is written in. The values are converted later, as they are read.

Floats get the requested dtype, with three exceptions: quantized tensors, tensors that a 16-bit run kept in fp32, and
those that match `keep_fp32`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from ..catalog import Catalog, DType, FixedDType, Parameter
from ..patterns import matching
from ..wording import option
from .base import Config, Context, with_warnings

QUANTIZED = "they are quantized values or their scales"
KEPT_BY_THE_RUN = "the 16-bit model itself kept them in fp32"
REQUESTED = "they were asked for in fp32"

_16_BIT = (DType.BF16, DType.F16)
_INTEGER_CODES = (DType.U8, DType.I8, DType.U16, DType.I16, DType.U32, DType.I32)
# These two match the last part of a name. They cover GPTQ, AWQ, bitsandbytes, compressed-tensors, MXFP4, FP8, HQQ,
# AQLM, MLX, quanto and ModelOpt.
_CODES = re.compile(r"weight|blocks|codes|_data|W_q")
_SCALES = re.compile(r"scal|absmax|amax|zero|quant_|SCB|codebook|lookup_table|offset|^biases$|^_shift$")
# Scales of activations and of the KV cache, which may lie in a module that has no quantized weight.
_ACTIVATION_SCALES = re.compile(r"(^|\.)([qkv]|kv|prob|input|output)_(scale|zero_point)$|_quantizer\.")


def cast(catalog: Catalog, context: Context) -> Catalog:
    """It judges by the stored dtypes, so `combine` calls it on each input. Their result is then left as it is."""
    if catalog.float_dtype is not None:
        return catalog
    options = context.options
    fixed: dict[str, FixedDType] = {}  # by stored name
    if options.float_type in _16_BIT:
        fixed |= {p.name: FixedDType(DType.F32, KEPT_BY_THE_RUN) for p in _kept_in_fp32(catalog, context.configs.model)}
    fixed |= {p.name: FixedDType(p.weight.dtype, QUANTIZED) for p in quantized(catalog, context.configs.model)}
    return replace(_with_fixed(catalog, fixed), float_dtype=options.float_type)


def keep_fp32(catalog: Catalog, context: Context) -> Catalog:
    patterns, parameters = context.options.keep_fp32, catalog.parameters
    matched = (parameters[name] for name in matching(patterns, parameters))
    fixed = {p.name: FixedDType(DType.F32, REQUESTED) for p in matched if p.weight.dtype.is_float and not p.fixed_dtype}
    unmatched = (pattern for pattern in patterns if not matching([pattern], parameters, catalog.missing))
    warnings = (f"{option('keep_fp32')} {pattern!r} matches no tensor." for pattern in unmatched)
    return with_warnings(_with_fixed(catalog, fixed), warnings)


def _with_fixed(catalog: Catalog, fixed: dict[str, FixedDType]) -> Catalog:
    parameters = catalog.parameters
    if changed := {name: replace(parameters[name], fixed_dtype=dtype) for name, dtype in fixed.items()}:
        return replace(catalog, parameters={name: changed.get(p.name, p) for name, p in parameters.items()})
    return catalog


def scaled_or_packed(catalog: Catalog, config: Config | None) -> list[Parameter]:
    """`quantized`, and the integer codes too."""
    floats = quantized(catalog, config)
    if not floats and "quantization_config" not in (config or {}):
        return []
    return [*(p for p in catalog.stored if not p.weight.dtype.is_float and _holds_codes(p, catalog, False)), *floats]


def quantized(catalog: Catalog, config: Config | None = None) -> list[Parameter]:
    """The float tensors that only mean something together: codes, packed containers and their scales.

    FP8 tensors without any scale, in a model whose config does not say that it is quantized, are ordinary weights.
    """
    settings = (config or {}).get("quantization_config")
    is_bitsandbytes = isinstance(settings, dict) and settings.get("quant_method") == "bitsandbytes"
    codes = {p.name for p in catalog.stored if _holds_codes(p, catalog, is_bitsandbytes)}
    if not codes:
        return []
    # A scale is a sibling of the codes (`proj.weight_scale`), or is named below them (`proj.weight.absmax`).
    owners = codes | {name.rpartition(".")[0] for name in codes}
    scales = set()
    for parameter in catalog.stored:
        owner, _, last = parameter.name.rpartition(".")
        is_fp8_weight = parameter.name in codes and parameter.weight.dtype is not DType.F8_E8M0 and last == "scale"
        if owner in owners and _SCALES.search(last) and not is_fp8_weight:  # some models call a norm's weight `scale`
            scales.add(parameter.name)
    if not scales and not settings:
        return []
    names = codes | scales
    return [
        p for p in catalog.stored if p.weight.dtype.is_float and (p.name in names or _ACTIVATION_SCALES.search(p.name))
    ]


def _holds_codes(parameter: Parameter, catalog: Catalog, is_bitsandbytes: bool) -> bool:
    name, shape, dtype = parameter.name, parameter.weight.shape, parameter.weight.dtype
    if not dtype.is_float:
        return dtype in _INTEGER_CODES and len(shape) > 1 and bool(_CODES.search(name.rpartition(".")[2]))
    return dtype.size == 1 or is_packed(parameter, catalog, is_bitsandbytes)


def is_packed(parameter: Parameter, catalog: Catalog, is_bitsandbytes: bool = False) -> bool:
    """bitsandbytes packs 4-bit codes into a single column of any dtype, such as bf16."""
    is_column = parameter.weight.shape[1:] == (1,) and parameter.kind != "trainable"
    return is_column and (is_bitsandbytes or f"{parameter.name}.absmax" in catalog.parameters)


def _kept_in_fp32(catalog: Catalog, config: Config | None) -> list[Parameter]:
    """The tensors that the model held in fp32 although it ran in 16 bits, such as a router's bias.

    Rounding them would give a model that never ran. fp32 master weights are different: the model saw them rounded.
    """
    has_masters = catalog.training.precision in ("bf16", "fp16")

    def is_fp32(parameter: Parameter) -> bool:
        if parameter.working_copy is not None:
            return parameter.working_copy.dtype is DType.F32
        if has_masters and parameter.kind == "trainable":
            return parameter.trained_in_fp32
        return parameter.weight.dtype.size >= 4

    def is_mostly_16_bit(parameters: Iterable[Parameter]) -> bool:
        return sum(-p.weight.numel if is_fp32(p) else p.weight.numel for p in parameters) >= 0

    skipped = {parameter.name for parameter in quantized(catalog, config)}
    floats = [p for p in catalog.stored if p.weight.dtype.is_float and p.name not in skipped]
    candidates = [p for p in floats if p.weight.dtype is DType.F32 and is_fp32(p)]
    if not candidates or not (has_masters or is_mostly_16_bit(floats)):
        return []
    # If most trained parameters are fp32, they are the master weights of a mixed-precision run, as under FSDP.
    are_masters = not is_mostly_16_bit(p for p in floats if p.kind == "trainable")
    return [p for p in candidates if not (are_masters and p.kind == "trainable")]
