"""A Megatron GPT model as Hugging Face's Llama, Qwen2, Qwen3, Mixtral or Qwen3-MoE."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...catalog import Catalog, Tensor, views
from ...errors import ExportRefused
from ...wording import option, some
from ..base import Configs, with_warnings
from .conversions import chunk
from .names import numbers_of
from .trainer_layouts import Attention, Rule, by_rules, in_layer

_EMBEDDING, _OUTPUT_LAYER = "embedding.word_embeddings.weight", "output_layer.weight"
_CLASSES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "mixtral": "Mixtral", "qwen3_moe": "Qwen3Moe"}
_REQUIRED = {"normalization": "RMSNorm", "position_embedding_type": "rope", "swiglu": True}
# Settings that change what the model computes, but need not change a shape. Each must be unset or have its default.
_MUST_BE_OFF = """
    activation_func_clamp_value add_bias_linear apply_embedding_scaling apply_residual_connection_post_layernorm
    attention_chunk_size attention_output_gate attn_logit_softcapping experimental_attention_variant
    final_logit_softcapping glu_linear_offset heterogeneous_layers_config_path hybrid_layer_pattern
    hybrid_override_pattern is_hybrid_model layernorm_zero_centered_gamma linear_attention_freq mrope_section
    mtp_num_layers multi_latent_attention no_rope_freq qk_l2_norm quick_geglu rotary_interleaved
    rotary_seq_len_interpolation_factor seq_len_interpolation_factor softmax_scale spec squared_relu use_mup window_size
""".split()  # noqa: SIM905
_MUST_BE_OFF_WITH_EXPERTS = """
    moe_apply_probs_on_input moe_expert_capacity_factor moe_latent_size moe_mlp_glu_interleave_size
    moe_router_enable_expert_bias moe_router_force_biased moe_router_force_load_balancing moe_router_group_topk
    moe_shared_expert_intermediate_size
""".split()  # noqa: SIM905
_DEFAULTS = {"rotary_percent": 1, "softmax_type": "vanilla", "rope_type": "rope"}
_DEFAULTS_WITH_EXPERTS = {"moe_router_score_function": "softmax", "moe_router_topk_scaling_factor": 1}
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def to_hugging_face(catalog: Catalog, configs: Configs) -> Catalog:
    """In saved names, with a config that is derived from the run's settings."""
    settings = catalog.training.model_settings
    if not settings or _EMBEDDING not in catalog.parameters:
        lacks = _EMBEDDING if settings else "its settings (`args`, run_config.yaml or model.yaml)"
        raise ExportRefused(
            f"{catalog.path} has Megatron's layout, but lacks {lacks}. Convert the complete checkpoint that Megatron "
            "wrote.",
            "unmapped_setting",
        )
    config = _config(catalog)
    vocabulary, warnings = _vocabulary(catalog, configs)
    config["vocab_size"] = vocabulary
    if config["tie_word_embeddings"]:
        catalog = replace(catalog, parameters={n: p for n, p in catalog.parameters.items() if n != _OUTPUT_LAYER})
    converted = by_rules(catalog, _rules(config), "Megatron")
    given = configs.model or {}
    if differing := [key for key, value in config.items() if key in given and given[key] != value]:
        warnings.append(f"The given config.json differs from the run in {some(differing)}. The run's values are used.")
    config |= {key: given[key] for key in _TOKEN_IDS if key in given}
    return with_warnings(replace(converted, config=config), warnings)


def _config(catalog: Catalog) -> dict[str, Any]:
    settings = catalog.training.model_settings

    def number(*names: str) -> Any:
        """The first of these settings that is set."""
        value = next((settings[name] for name in names if settings.get(name)), None)
        if type(value) not in (int, float) or value <= 0:  # type: ignore[operator]
            raise ExportRefused(f"The settings of {catalog.path} do not give {names[0]}.", "unmapped_setting")
        return value

    layers, heads, width = number("num_layers"), number("num_attention_heads"), number("hidden_size")
    has_experts, has_qk_norm = bool(settings.get("num_experts")), bool(settings.get("qk_layernorm"))
    dense = sorted({numbers_of(name)[0] for name in catalog.parameters if name.endswith(".mlp.linear_fc2.weight")})
    model_type = "qwen3" if has_qk_norm else "qwen2" if settings.get("add_qkv_bias") else "llama"
    model_type = model_type if not has_experts else "qwen3_moe" if has_qk_norm else "mixtral"
    if unmapped := list(_unmapped(settings, model_type, bool(dense))):
        raise ExportRefused(
            f"The run's {some(unmapped)} would be lost: ckptsvc converts Megatron to Llama, Qwen2, Qwen3, Mixtral and "
            f"Qwen3-MoE, and none of them computes that. Convert without {option('to')} to get its own names.",
            "unmapped_setting",
            option="to",
        )
    rope = _rope_scaling(settings)
    config = {
        "architectures": [f"{_CLASSES[model_type]}ForCausalLM"],
        "model_type": model_type,
        "head_dim": settings.get("kv_channels") or width // heads,
        "hidden_act": "silu",
        "hidden_size": width,
        "intermediate_size": number("ffn_hidden_size"),
        "max_position_embeddings": number("max_position_embeddings"),
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "num_key_value_heads": number("num_query_groups", "num_attention_heads"),
        "rms_norm_eps": number("layernorm_epsilon"),
        # transformers 5 reads the first of these three. transformers 4 and llama.cpp read the other two.
        "rope_parameters": (rope or {"rope_type": "default"}) | {"rope_theta": float(number("rotary_base"))},
        "rope_scaling": rope,
        "rope_theta": float(number("rotary_base")),
        "tie_word_embeddings": not settings.get("untie_embeddings_and_output_weights"),
    }
    if has_experts:
        expert_size = number("moe_ffn_hidden_size", "ffn_hidden_size")
        config |= {"num_local_experts": number("num_experts"), "num_experts_per_tok": number("moe_router_topk")}
        if model_type == "mixtral":
            return config | {"intermediate_size": expert_size}
        config |= {"num_experts": number("num_experts"), "moe_intermediate_size": expert_size}
        config |= {"decoder_sparse_step": 1, "mlp_only_layers": dense}
        config["norm_topk_prob"] = not settings.get("moe_router_pre_softmax")
    return config


def _unmapped(settings: Mapping[str, Any], model_type: str, has_dense_layers: bool) -> Iterator[str]:
    must_be_off, defaults = list(_MUST_BE_OFF), dict(_DEFAULTS)
    if model_type != "qwen2":
        must_be_off.append("add_qkv_bias")
    if model_type in ("mixtral", "qwen3_moe"):
        must_be_off += _MUST_BE_OFF_WITH_EXPERTS
        defaults |= _DEFAULTS_WITH_EXPERTS
        if "sinkhorn" in str(settings.get("moe_router_load_balancing_type")):
            must_be_off.append("moe_router_load_balancing_type")
    if model_type == "mixtral":
        must_be_off += ["moe_router_pre_softmax", *["moe_layer_freq"] * has_dense_layers]
    names = (
        *(name for name, value in _REQUIRED.items() if settings.get(name) != value),
        *(name for name in must_be_off if settings.get(name)),
        *(name for name, value in defaults.items() if settings.get(name) not in (None, value)),
    )
    return (f"{name}={settings.get(name)}" for name in names)


def _rope_scaling(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """NeMo's Llama 3.1 config has no switch for it, and names its factor `scale_factor`."""
    if not settings.get("use_rope_scaling") and not settings.get("scale_factor"):
        return None
    return {
        "rope_type": "llama3",
        "factor": settings.get("scale_factor") or settings.get("rope_scaling_factor") or 8.0,
        "low_freq_factor": settings.get("low_freq_factor") or 1.0,
        "high_freq_factor": settings.get("high_freq_factor") or 4.0,
        "original_max_position_embeddings": settings.get("old_context_len") or 8192,
    }


def _vocabulary(catalog: Catalog, configs: Configs) -> tuple[int, list[str]]:
    """Megatron pads the vocabulary with rows that are trained, and with a real tokenizer does not record its size."""
    rows = (catalog.parameters[_EMBEDDING].weight.shape or (0,))[0]
    known = (catalog.training.model_settings.get("vocab_size"), (configs.model or {}).get("vocab_size"))
    size = next((size for size in (*known, configs.tokenizer_size) if type(size) is int and size > 0), None)
    if size is None:
        return rows, [
            f"The true size of the vocabulary is not recorded, so all {rows:,} rows are kept, padding included. The "
            "model can then predict ids that the tokenizer does not have. Give a folder with the tokenizer.json or "
            f"the config.json as {option('assets_from')}."
        ]
    if size > rows:
        raise ExportRefused(
            f"The vocabulary has {size:,} tokens, but {_EMBEDDING} has only {rows:,} rows. Give the run's own "
            f"tokenizer as {option('assets_from')}.",
            "config_mismatch",
            option="assets_from",
        )
    return size, []


def _rules(config: Mapping[str, Any]) -> dict[str, Rule]:
    def unpadded(tensor: Tensor) -> list[Tensor]:
        return [views.slice_dim(tensor, 0, 0, config["vocab_size"])]

    def halves(tensor: Tensor) -> list[Tensor]:
        return chunk(tensor, 2)

    attention = Attention(config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"])
    is_mixtral = config["model_type"] == "mixtral"
    block = "block_sparse_moe" if is_mixtral else "mlp"
    projections = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    gate, up, down = (f"{block}.experts.#.{name}.weight" for name in projections)
    in_layers = {
        "input_layernorm.weight": in_layer("input_layernorm.weight"),
        "self_attention.linear_qkv.layer_norm_weight": in_layer("input_layernorm.weight"),
        **{
            f"self_attention.linear_qkv.{kind}": in_layer(
                *(f"self_attn.{name}_proj.{kind}" for name in "qkv"), view=attention.split
            )
            for kind in ("weight", "bias")
        },
        "self_attention.q_layernorm.weight": in_layer("self_attn.q_norm.weight"),
        "self_attention.k_layernorm.weight": in_layer("self_attn.k_norm.weight"),
        "self_attention.linear_proj.weight": in_layer("self_attn.o_proj.weight"),
        "pre_mlp_layernorm.weight": in_layer("post_attention_layernorm.weight"),
        "mlp.linear_fc1.layer_norm_weight": in_layer("post_attention_layernorm.weight"),
        "mlp.linear_fc1.weight": in_layer("mlp.gate_proj.weight", "mlp.up_proj.weight", view=halves),
        "mlp.linear_fc2.weight": in_layer("mlp.down_proj.weight"),
        "mlp.router.weight": in_layer(f"{block}.gate.weight"),
        "mlp.experts.local_experts.#.linear_fc1.weight": in_layer(gate, up, view=halves),
        "mlp.experts.local_experts.#.linear_fc2.weight": in_layer(down),
    }
    return {f"decoder.layers.#.{name}": rule for name, rule in in_layers.items()} | {
        _EMBEDDING: Rule(("model.embed_tokens.weight",), unpadded),
        "decoder.final_layernorm.weight": Rule(("model.norm.weight",)),
        _OUTPUT_LAYER: Rule(("lm_head.weight",), unpadded),
    }
