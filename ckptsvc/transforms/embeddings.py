"""Finding a model's token embeddings by name, and comparing them with its config."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..catalog import Catalog
from .base import Config

# PEFT moves the weight of a layer that it adapts to `base_layer` or `token_adapter.base_layer`.
_LAYER = r"(^|\.)({})(\.token_adapter)?(\.base_layer)?\.(weight|bias)$"
_INPUT = (
    "embed_tokens|wte|word_embeddings?|embed_in|tok_embeddings|tokens_embed|shared|backbone.embeddings|rwkv.embeddings"
)
INPUT_EMBEDDING = re.compile(_LAYER.format(_INPUT))
EMBEDDING = re.compile(_LAYER.format(f"{_INPUT}|lm_head|embed_out|decoder|output_projection|proj_out|predictions"))
# Model types whose embedding has more rows than `vocab_size`.
_ADDED_ROWS = {"mllama": 8, "mllama_text_model": 8, "moshi": 1, "molmo2": 128, "molmo2_text": 128}
_ADDED_ROWS_UNKNOWN = ("csm", "kyutai_speech_to_text")


def embedding_shapes(catalog: Catalog) -> dict[str, tuple[int, ...]]:
    shapes = ((name, p.weight.shape) for name, p in catalog.parameters.items() if INPUT_EMBEDDING.search(name))
    return {name: shape for name, shape in shapes if len(shape) == 2 and shape[1] > 1}


def other_vocabulary(catalog: Catalog, config: Config) -> tuple[str, int] | None:
    """The name and rows of the token embedding, if the config gives the vocabulary another size."""
    if (model_type := str(config.get("model_type"))) in _ADDED_ROWS_UNKNOWN:
        return None
    added = _ADDED_ROWS.get(model_type, 0)
    sizes = {size + added for size in numbers(config, "vocab(_size)?$")}
    rows = {name: shape[0] for name, shape in embedding_shapes(catalog).items()}
    return next(iter(rows.items()), None) if sizes and sizes.isdisjoint(rows.values()) else None


def numbers(config: Config, key_pattern: str) -> Iterator[int]:
    """The integers under the matching keys, also in sub-configs such as `text_config`."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from numbers(value, key_pattern)
        elif type(value) is int and re.search(key_pattern, key):
            yield value
