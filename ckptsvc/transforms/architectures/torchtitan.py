"""torchtitan's Llama as Hugging Face's. The checkpoint stores no settings, so the user gives the config."""

from __future__ import annotations

from dataclasses import replace

from ...catalog import Catalog, Tensor, views
from ...errors import ExportRefused
from ...wording import option
from ..base import Config, Configs, setting, with_warnings
from .conversions import regrouped
from .trainer_layouts import Attention, Rule, by_rules, in_layer

TIED_NAMES = (("tok_embeddings.weight", "output.weight"), ("tok_embeddings.weight", "lm_head.weight"))


def to_hugging_face(catalog: Catalog, configs: Configs) -> Catalog:
    config = configs.model or {}
    if config.get("model_type") != "llama":
        found = f"config.json is that of {config.get('model_type')!r}" if config else "no config.json was found"
        raise ExportRefused(
            f"{catalog.path} has torchtitan's layout, which ckptsvc converts only for Llama, and {found}. The "
            f"checkpoint does not record the number of heads. Give a folder with the model's Llama config.json as "
            f"{option('assets_from')}.",
            "assets_not_found",
            option="assets_from",
        )
    converted = replace(by_rules(catalog, _rules(_attention(config)), "torchtitan"), config=config)
    scaling = {setting(config, f"{key}.rope_type") for key in ("rope_parameters", "rope_scaling")}
    warning = (
        "torchtitan's Llama 3 scales its rotary embeddings (rope_type llama3, factor 8, low 1, high 4, original length "
        "8192), and config.json does not. Add that unless the run turned it off."
    )
    return converted if "llama3" in scaling else with_warnings(converted, [warning])


def _attention(config: Config) -> Attention:
    heads, width = config.get("num_attention_heads"), config.get("hidden_size")
    if type(heads) is int and type(width) is int and heads > 0:
        attention = Attention(
            heads, config.get("num_key_value_heads") or heads, config.get("head_dim") or width // heads
        )
        if all(type(number) is int and number > 0 for number in attention):
            return attention
    raise ExportRefused("config.json must give num_attention_heads and hidden_size.", "config_mismatch")


def _rules(attention: Attention) -> dict[str, Rule]:
    def rotated(tensor: Tensor, heads: int) -> Tensor:
        """torchtitan rotates pairs of neighbouring rows. Hugging Face has a head's even rows, then its odd rows."""
        return regrouped(tensor, 0, (heads, attention.head_dim // 2, 2))

    def unfused(tensor: Tensor) -> list[Tensor]:
        query, key, value = attention.split(tensor)
        return [rotated(query, attention.heads), rotated(key, attention.kv_heads), value]

    query, key, value, output = (f"self_attn.{name}_proj.weight" for name in "qkvo")
    gate, up, down = (f"mlp.{name}_proj.weight" for name in ("gate", "up", "down"))
    in_layers = {
        "attention.wq": in_layer(query, view=lambda tensor: [rotated(tensor, attention.heads)]),
        "attention.wk": in_layer(key, view=lambda tensor: [rotated(tensor, attention.kv_heads)]),
        "attention.wv": in_layer(value),
        "attention.qkv_linear.wqkv": in_layer(query, key, value, view=unfused),
        "attention.wo": in_layer(output),
        "feed_forward.w1": in_layer(gate),
        "feed_forward.w3": in_layer(up),
        "feed_forward.w13": in_layer(gate, up, view=views.unbind),
        "feed_forward.w2": in_layer(down),
        "attention_norm": in_layer("input_layernorm.weight"),
        "ffn_norm": in_layer("post_attention_layernorm.weight"),
    }
    return {f"layers.#.{name}.weight": rule for name, rule in in_layers.items()} | {
        "tok_embeddings.weight": Rule(("model.embed_tokens.weight",)),
        "norm.weight": Rule(("model.norm.weight",)),
        "output.weight": Rule(("lm_head.weight",)),
        "lm_head.weight": Rule(("lm_head.weight",)),
        "freqs_cis": Rule(()),  # computed from the config
    }
