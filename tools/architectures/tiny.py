"""Tiny transformers models of any type, made by shrinking the default config."""

import contextlib
import copy
import re
import warnings
from unittest import mock

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.logging.disable_progress_bar()

_MOST_ELEMENTS = 30_000_000
_LAYERS = re.compile(r"(^|_)(num|n)_(\w+_)?(layers?|blocks)$|(^|_)(layers|depth)$")
_NOT_LAYERS = re.compile(r"nextn|mtp|shared|dense|window|hash|first|last")
_EXPERTS = re.compile(r"(^|_)(num|n)_(local_|routed_)?experts$")
_HEADS = re.compile(r"heads?$")
_WIDTH = re.compile(r"(size|dims?|width|channels|d_model|d_ff|d_kv|d_inner|n_embd|n_inner|_rank|_hidden|features)(_|$)")
_NOT_A_WIDTH = re.compile(r"patch|kernel|image|img|window|chunk|merge|block_size|grid|pool|stride|frame|sample")
_LONG = re.compile(r"vocab|position|n_ctx|seq_len|codebook_size|buckets")
_STAGES = re.compile(r"^_?out_|stage_names|^depths$")
# The most useful class of a model type comes first.
_FIRST = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM")
# Values for settings whose default is None, although the model cannot be built without them.
_UNSET = {
    "deepstack_layer_map": [[-1, 0]],
    "downsample_rate": "1/2",
    "head_dim": 8,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
    "indexer_head_dim": 8,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 2,
    "moe_intermediate_size": 48,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 2,
    "ple_embed_dim": 32,
    "ple_layer_ids": [1],
    "prediction_length": 2,
    "spatial_target_layers": [1],
    "top_k_experts": 2,
    "vocab_size": 64,
    "vocabulary_map": {"<image>": 1, "<|extra_200|>": 2},
}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}


def _adjustments(layers):
    """Settings that the general rules get wrong, by the name of the config's class."""
    hybrid = ["hybrid", "linear_attention", *["hybrid"] * (layers - 2)]
    alternating = [at % 2 for at in range(layers)]
    return {
        "AutoformerConfig": {"context_length": 2},
        "CohereCompassTextConfig": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [1, 1, 2]}}},
        "DbrxAttentionConfig": {"rope_theta": 10000.0},
        "DebertaV2Config": {"norm_rel_ebd": "none"},  # the model reads it, but the config's class lacks it
        "DeepseekOcr2TextConfig": {"mlp_layer_types": [("dense", "sparse")[odd] for odd in alternating]},
        "Ernie4_5_VLMoeTextConfig": {"rope_parameters": _ROPE | {"mrope_section": [1, 1, 2]}, "head_dim": 8},
        "InformerConfig": {"context_length": 2},
        "Lfm2MoeConfig": {"layer_types": [("conv", "full_attention")[odd] for odd in alternating]},
        "MimiConfig": {"upsample_groups": 1},
        "MoonshineStreamingConfig": {"num_key_value_heads": 2},
        "MuseSparkAudioConfig": {"hidden_sizes": [8, 16, 24, 32]},
        "PerceiverConfig": {"d_latents": 32, "num_self_attends_per_block": layers, "qk_channels": 32},
        "Qwen2_5OmniBigVGANConfig": {"upsample_initial_channel": 64},
        "Qwen3OmniMoeTalkerConfig": {"spatial_merge_size": 2},
        "Qwen3OmniMoeTalkerTextConfig": {"shared_expert_intermediate_size": 48},
        "ReformerConfig": {"is_decoder": True, "axial_pos_embds": False},
        "TimeSeriesTransformerConfig": {"context_length": 2},
        "Zamba2Config": {"layers_block_type": hybrid, "hybrid_layer_ids": [0, *range(2, layers)]},
        "ZambaConfig": {"layers_block_type": hybrid},
    }


def _arguments(model_type, layers):
    """For configs that derive settings for each layer when they are built."""
    dots = {"num_hidden_layers": layers, "layer_types": ["indexed_attention"] * layers}
    assistant = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    arguments = {
        "dots3_note": {"text_config": dots},
        "dots3_note_text": dots,
        "gemma4_assistant": {"text_config": assistant},
    }
    return arguments.get(model_type, {})


def classes_by_model_type():
    """The names of the classes that transformers' Auto classes give for each model type."""
    mappings = [name for name in vars(modeling_auto) if re.fullmatch(r"MODEL_(\w+_)?MAPPING_NAMES", name)]
    mappings = [*(f"MODEL_FOR_{name}_MAPPING_NAMES" for name in _FIRST), *mappings]
    found = {}
    for mapping in mappings:
        for model_type, names in getattr(modeling_auto, mapping, {}).items():
            if model_type in CONFIG_MAPPING_NAMES:
                found.setdefault(model_type, {}).update(dict.fromkeys([names] if isinstance(names, str) else names))
    return {model_type: list(found[model_type]) for model_type in sorted(found)}


def tiny_config(model_type, class_name, layers=3, experts=4):
    """The smallest config from which the class can be built, or None."""
    for divisor in (None, 16, 4, 1):
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = shrunk(model_type, layers, experts, divisor)
            sizes = [tensor.numel() for tensor in on_meta(class_name, config).state_dict().values()]
            if sizes and sum(sizes) <= _MOST_ELEMENTS:
                return config
    return None


def shrunk(model_type, layers, experts, divisor):
    config = CONFIG_MAPPING[model_type](**_arguments(model_type, layers))
    _shrink(config, layers, experts, divisor)
    return config


def on_meta(class_name, config, dtype=torch.float32):
    with torch.device("meta"), warnings.catch_warnings(), mock.patch.object(torch.nn.Linear, "reset_parameters"):
        warnings.simplefilter("ignore")
        return getattr(transformers, class_name)._from_config(copy.deepcopy(config), dtype=dtype)


def numbered(class_name, config, dtype=torch.float64):
    """A model whose elements count up from 0, so that in float64 each one is different."""
    model = on_meta(class_name, config)
    made, start = {}, 0
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            for name, tensor in held.items():
                if tensor is not None and id(tensor) not in made:
                    values = torch.arange(start, start + tensor.numel()).to(dtype).reshape(tensor.shape)
                    start += tensor.numel()
                    is_parameter = held is module._parameters
                    made[id(tensor)] = tensor, torch.nn.Parameter(values, False) if is_parameter else values
                if tensor is not None:
                    held[name] = made[id(tensor)][1]
    return model


def sub_configs(config):
    return {key: value for key, value in vars(config).items() if isinstance(value, PreTrainedConfig)}


def _shrink(config, layers, experts, divisor):
    """Without a `divisor`, widths get fixed small values. With one they keep their ratios."""
    counts = {value for key, value in vars(config).items() if _is_layer_count(key, value)}
    for key, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            if key == "vision_config" and hasattr(value, "model_args"):
                value = vars(config)[key] = _in_place_of_timm(value)
            _shrink(value, layers, experts, divisor)
        elif value in (None, []) and key in _UNSET:
            vars(config)[key] = _UNSET[key]
        elif type(value) is int:
            vars(config)[key] = _small(key, value, layers, experts, divisor)
        elif isinstance(value, list | tuple) and value and key != "architectures":
            if (
                len(value) in counts and not _WIDTH.search(key) and not _STAGES.search(key)
            ):  # one entry for each layer; keep each kind of entry
                kinds = list({repr(item): item for item in value}.values())
                vars(config)[key] = type(value)(kinds[at % len(kinds)] for at in range(layers))
            elif all(type(item) is int for item in value) and (_WIDTH.search(key) or _EXPERTS.search(key)):
                small = (_small(key, item, layers, experts, divisor) for item in value)
                vars(config)[key] = type(value)(small)[: layers if len(value) in counts else None]
            elif key == "depths":
                vars(config)[key] = type(value)(min(depth, 2) for depth in value)
    vars(config).update(_adjustments(layers).get(type(config).__name__, {}))


def _in_place_of_timm(config):
    """timm is not installed. The table then describes the rest of the model, and leaves the vision tower unchecked."""
    stand_in = transformers.SiglipVisionConfig()
    vars(stand_in).update(vars(config), model_args={"embed_dim": 32})
    return stand_in


def _is_layer_count(key, value):
    return type(value) is int and value > 4 and _LAYERS.search(key) and not _NOT_LAYERS.search(key)


def _small(key, value, layers, experts, divisor):
    if _LAYERS.search(key) and not _NOT_LAYERS.search(key):
        return layers if _is_layer_count(key, value) else value
    if _EXPERTS.search(key):
        return experts if value > 1 else value
    if re.search("kv_shared_layers|num_filters|split_ngram_parts", key):
        return min(value, {"num_filters": 4, "split_ngram_parts": experts}.get(key, 1))
    if re.search("first_k_dense|num_dense_layers|moe_layer_start", key):
        return min(value, 1)
    if key.endswith(("token_id", "_idx", "token_index", "pad_index")):
        return min(value, 3)
    if _LONG.search(key):
        return min(value, 64)
    if divisor is None and _HEADS.search(key):
        return min(value, 2 if re.search("key_value|kv", key) else 4)
    if _WIDTH.search(key) and not _NOT_A_WIDTH.search(key) and value > 32:
        if divisor:
            return value // divisor if value % divisor == 0 else value
        return 8 if re.search("head|d_kv", key) else 48 if re.search("intermediate|ff|inner|mlp", key) else 32
    return value
