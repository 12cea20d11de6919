"""nanoGPT's model as Hugging Face's GPT-2."""

from __future__ import annotations

from dataclasses import replace

from ...catalog import Catalog, Parameter, views
from ..base import Configs
from . import NANOGPT_SETTINGS
from .trainer_layouts import Rule, by_rules

_EMBEDDING = "transformer.wte.weight"
_LINEAR = [f"transformer.h.#.{name}" for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")]
_NORMS = ["transformer.h.#.ln_1", "transformer.h.#.ln_2", "transformer.ln_f"]


def to_hugging_face(catalog: Catalog, configs: Configs) -> Catalog:
    settings = catalog.training.model_settings
    unchanged = [_EMBEDDING, "transformer.wpe.weight", "lm_head.weight", *(f"{name}.weight" for name in _NORMS)]
    rules = {name: Rule((name,)) for name in (*unchanged, *(f"{name}.bias" for name in _LINEAR + _NORMS))}
    # GPT-2's Conv1D layers hold the transpose of a linear layer's weight.
    rules |= {f"{name}.weight": Rule((f"{name}.weight",), lambda t: [views.transpose(t, 0, 1)]) for name in _LINEAR}
    rules["transformer.h.#.attn.bias"] = Rule(())  # the causal mask
    converted = by_rules(catalog, rules, "nanoGPT")
    if settings.get("bias") is False:
        converted = _with_zero_biases(converted)
    config = {key: value for key, value in (configs.model or {}).items() if key.endswith("_token_id")} | {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "activation_function": "gelu",
        **{key: settings[name] for name, key in NANOGPT_SETTINGS.items()},
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), settings.get("dropout", 0.0)),
        "vocab_size": (catalog.parameters[_EMBEDDING].weight.shape or (0,))[0],
        "tie_word_embeddings": True,
    }
    return replace(converted, config=config)


def _with_zero_biases(catalog: Catalog) -> Catalog:
    """GPT-2 always has biases."""
    from ..formulas import Zeros

    parameters = dict(catalog.parameters)
    for name, parameter in catalog.parameters.items():
        if ".h." in name or ".ln_f." in name:
            bias = f"{name.removesuffix('weight')}bias"
            parameters.setdefault(bias, Parameter(bias, "frozen", Zeros(parameter.weight.shape[-1:]).as_tensor()))
    return replace(catalog, parameters=parameters)
