"""Warnings about an export that is exact, but that a loader would not load as the model that was trained.

from_pretrained does not fail on names that it does not know: it fills the model with random values.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from ..catalog import Catalog
from ..catalog.wrappers import unwrapped
from ..formats.safetensors.conventions import DIFFUSERS_MODEL
from ..transforms import Context
from ..transforms.architectures import may_save_other_names, trainer_of
from ..transforms.base import Config, is_diffusers
from ..wording import option

_RANDOM = "from_pretrained does not know such names, and would leave the weights random."
_LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.([0-9]{1,6})\.")
_SENTENCE_TRANSFORMER = re.compile(r"0\.(auto_)?model\.")
# Model types whose config or names look wrong to these checks although they are right.
_IRREGULAR = ("dory", "efficientnet", "hrm_text", "kosmos-2", "levit", "neomme")


def loader_warnings(exported: Catalog, context: Context, file_names: Sequence[str]) -> Iterator[str]:
    """`exported` is the catalog after the transforms. The last of `file_names` is the weights file or its index."""
    if context.options.adapter or context.options.to == "hf":
        return
    if trainer := trainer_of(exported, context.configs.model):
        yield f"The names and layouts are {trainer}'s own. For from_pretrained, convert with {_hf()}."
        return
    config = context.configs.model
    yield from _wrapper_names(exported, context, file_names)
    yield from _live_names(exported, config or {})
    if config is None:
        return
    if example := next((name for name in exported.parameters if ".base_layer." in name), None):
        yield (
            f"Names such as {example} are those of a PEFT model. {_RANDOM} Export the adapter with "
            f"{option('adapter', True)}."
        )
    if is_diffusers(config):
        yield (
            f"This is a diffusers model, and diffusers looks for another file name. Rename {file_names[-1]} to "
            f"{re.sub('(pytorch_)?model', DIFFUSERS_MODEL, file_names[-1], count=1)}, or convert with {_hf()}."
        )
    elif config.get("model_type") not in _IRREGULAR and (mismatch := _size_mismatch(exported, context, config)):
        yield (
            f"config.json does not describe these tensors: {mismatch}. from_pretrained would fail, or load another "
            f"model than was trained. Give a folder with the run's own config.json as {option('assets_from')}."
        )


def _wrapper_names(exported: Catalog, context: Context, file_names: Sequence[str]) -> Iterator[str]:
    """Names that hold the name of a wrapper, such as torch.compile's `_orig_mod`, and the options that remove it."""
    names = list(exported.parameters)
    prefix = _outer_modules(names, context, file_names)
    inner: dict[str, str] = {}  # each rename that is needed, with a name that needs it
    for name in names:
        if unwrapped(rest := name.removeprefix(prefix)) != rest:
            for part in set(rest.split(".")) - set(unwrapped(rest).split(".")):
                inner.setdefault(f"{part}.=", name)
    # A model may have its own submodule called `module`, but a DistributedDataParallel has no other child.
    wrapped = [name for name in names if ".module." in name.removeprefix(prefix)]
    if wrapped and context.configs.model and context.configs.model.get("model_type") not in _IRREGULAR:
        parents = tuple({name[: name.index(".module.", len(prefix))] + "." for name in wrapped})
        if sum(name.startswith(parents) for name in names) == len(wrapped):
            inner[".module.=."] = wrapped[0]
    if not prefix and not inner:
        return
    advice = []
    if prefix:
        # There is only one strip_prefix, so the new one must cover the one that was given.
        longer = f"{(context.options.strip_prefix or '').rstrip('.')}.{prefix}"
        is_longer = any(name.startswith(longer) for name in context.source.parameters)
        advice.append(option("strip_prefix", longer if is_longer else prefix))
    if inner:
        advice.append(option("rename", sorted(inner, reverse=True)))
    example = next(iter(inner.values()), None) or next(name for name in names if name.startswith(prefix))
    yield (
        f"Names such as {example} include a module that wrapped the model during training. {_RANDOM} Convert with "
        f"{' and '.join(advice)} to remove it.{f' {_hf()} does that too.' if context.configs.model else ''}"
    )


def _outer_modules(names: list[str], context: Context, file_names: Sequence[str]) -> str:
    """The start of the names that belongs to modules around the model, with its last dot."""
    common = os.path.commonprefix(names)  # noqa: RUF071  (these are not paths)
    common = common[: common.rfind(".") + 1]
    prefix = ""
    for part in common.split(".")[:-1]:
        if part != "module" and unwrapped(f"{part}.weight") != "weight":
            break
        prefix += f"{part}."
    if context.configs.model is None or any(".base_layer." in name for name in names):
        return prefix
    if "modules.json" in file_names:
        for name in names:
            if name.startswith(prefix) and (match := _SENTENCE_TRANSFORMER.match(name, len(prefix))):
                return name[: match.end()]
    # A script's own module, such as a LightningModule. A language model's head is at the top level.
    is_complete = len(names) == len(context.source.parameters)
    return common if is_complete and f"{common}lm_head.weight" in names else prefix


def _live_names(exported: Catalog, config: Config) -> Iterator[str]:
    if example := next((name for name in exported.parameters if name.endswith(".experts.w1")), None):
        yield (
            f"Names such as {example} are those of the modules that DeepSpeed's AutoEP puts in place of a model's "
            "expert layers. from_pretrained and other loaders of the original model expect other names."
        )
        return
    if example := _name_saved_otherwise(exported, config):
        yield (
            f"Names such as {example} are the ones that transformers 5 uses in memory. Its from_pretrained loads the "
            f"export, but other loaders (vLLM, llama.cpp, transformers 4) expect the saved names. Convert with {_hf()} "
            "to get those."
        )
    elif not config and (
        example := next((n for n in exported.parameters if n.endswith(".experts.gate_up_proj")), None)
    ):
        yield (
            f"Names such as {example} are the ones that transformers 5 uses in memory. Most such models are saved with "
            f"one tensor for each expert. Convert with {_hf()} and the model's config.json to get the saved names."
        )


def _name_saved_otherwise(exported: Catalog, config: Config) -> str | None:
    if not may_save_other_names(config.get("model_type")):
        return None
    from ..transforms.architectures.translation import name_saved_otherwise

    return name_saved_otherwise(exported, config)


def _hf() -> str:
    return option("to", "hf")


def _size_mismatch(exported: Catalog, context: Context, config: Config) -> str | None:
    """A config may describe several sub-models, so a size counts as wrong only if it fits none of them."""
    from ..transforms.embeddings import embedding_shapes, numbers, other_vocabulary

    if found := other_vocabulary(exported, config):
        return f"{found[0]} has {found[1]} rows, which is not its vocab_size"
    widths = set(numbers(config, r"(hidden|embedding|emb)_size$|^(n_embd|d_model|dim)$|_(embed(_proj)?|emb)_dim$"))
    shapes = embedding_shapes(exported)
    if widths and shapes and "quantization_config" not in config and widths.isdisjoint(s[1] for s in shapes.values()):
        name, shape = next(iter(shapes.items()))
        return f"{name} has {shape[1]} columns, which is not its hidden_size"

    options, text_config = context.options, config.get("text_config")
    text_config = text_config if isinstance(text_config, dict) else config
    layers = next((text_config[key] for key in ("num_hidden_layers", "n_layer") if key in text_config), None)
    if type(layers) is not int or options.include or options.trainable_only or exported.missing:
        return None
    width = text_config.get("hidden_size")
    if not shapes and width and not any(width in parameter.weight.shape for parameter in exported.stored):
        return f"no tensor has a dimension of its hidden_size, {width}"
    counts: dict[str, int] = {}  # by the name of each list of layers
    for name in exported.parameters:
        if match := _LAYER_NUMBER.search(name):
            stack = name[: match.start(1)]
            counts[stack] = max(counts.get(stack, 0), int(match[1]) + 1)
    with_extra_layers = layers + sum(numbers(text_config, "^num_nextn_predict_layers$"))  # multi-token prediction
    if counts and {layers, with_extra_layers}.isdisjoint(counts.values()):
        stack = max(counts, key=counts.__getitem__)
        return f"it gives {layers} as the number of layers, and {stack}* has {counts[stack]}"
    return None
