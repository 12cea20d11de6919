"""Hugging Face's names and layouts for a model, as tables.

"Live" names are those of `model.state_dict()` in transformers. "Saved" names are those that `save_pretrained` writes,
and that vLLM and llama.cpp expect. Megatron, torchtitan and nanoGPT have layouts of their own.

Every conversion imports this module, so it holds only the quick questions. `translation` and `saving` do the work.
"""

from __future__ import annotations

import json
import os
from functools import lru_cache

from ...catalog import Catalog
from ..base import Config

TABLES = os.path.join(os.path.dirname(__file__), "transformers.jsonl")
NANOGPT_SETTINGS = {"n_layer": "n_layer", "n_head": "n_head", "n_embd": "n_embd", "block_size": "n_positions"}


def trainer_of(catalog: Catalog, config: Config | None = None) -> str | None:
    """The name of the trainer in whose own layout the catalog is."""
    names = catalog.parameters
    if any(name.endswith(".self_attention.linear_qkv.weight") for name in names):
        return "Megatron"
    if {"tok_embeddings.weight", "layers.0.attention.wo.weight"} <= names.keys():
        # transformers saves a few model types under these names too.
        return None if b'"tok_embeddings"' in table_of(str((config or {}).get("model_type"))) else "torchtitan"
    # nanoGPT's names are GPT-2's, so only its stored `model_args` tell the two apart.
    has_settings = NANOGPT_SETTINGS.keys() <= catalog.training.model_settings.keys()
    return "nanoGPT" if has_settings and any(name.endswith("transformer.wte.weight") for name in names) else None


def is_saved_model(catalog: Catalog) -> bool:
    """Whether the files are of a kind that save_pretrained writes, and so probably have saved names."""
    return catalog.format in ("safetensors", "torch")


def may_save_other_names(model_type: object) -> bool:
    line = table_of(model_type) if isinstance(model_type, str) else b""
    return any(key in line for key in (b'"renames"', b'"conversions"', b'"sub_models"'))


@lru_cache(maxsize=32)
def table_of(model_type: str) -> bytes:
    """Its line of JSON, which is empty if the type is not known."""
    start = f'{{"model_type":{json.dumps(model_type)},'.encode()
    with open(TABLES, "rb") as lines:
        return next((line for line in lines if line.startswith(start)), b"")
