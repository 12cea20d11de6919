"""The names of a model's config and tokenizer files, which are copied along with its weights."""

import re

from .safetensors.conventions import ADAPTER_CONFIG

TEMPLATES = "additional_chat_templates"
MODULE_FOLDER = r"[0-9]+_\w+"
MODULE_WEIGHTS = r"model\.safetensors|pytorch_model\.bin"
# adapter_config.json is copied only for an adapter export, because it makes from_pretrained look for an adapter.
_ASSET = re.compile(
    r"(generation_|tokenizer_|(video_)?preprocessor_|processor_|sentence_[a-z-]+_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken|normalizer|chat_template)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|bpe\.codes"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model|[^/]+\.(tiktoken|spm)"
    r"|(configuration|modeling|tokenization|(image_)?processing)_\w+\.py"
    rf"|{TEMPLATES}/[^/]+\.jinja"
    rf"|modules\.json|config_sentence_transformers\.json|{MODULE_FOLDER}/(\w*config\.json|{MODULE_WEIGHTS})"
)


def is_asset_name(name: str) -> bool:
    return name == ADAPTER_CONFIG or _ASSET.fullmatch(name) is not None
