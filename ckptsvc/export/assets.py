"""The config, tokenizer and other small files that make an export load with `from_pretrained`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..catalog import DType
from ..documents import parse_object, render
from ..errors import AccessDenied, NotFound
from ..formats.safetensors.conventions import ADAPTER_CONFIG
from ..storage import File, Store
from .files import PlannedFile

CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_TEMPLATES = "additional_chat_templates"
# Not adapter_config.json, unless an adapter is exported: beside it, from_pretrained takes a whole model for one.
_ASSET = re.compile(
    r"(generation_|tokenizer_|(video_)?preprocessor_|processor_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken|normalizer|chat_template)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|bpe\.codes"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model|[^/]+\.(tiktoken|spm)"
    r"|(configuration|modeling|tokenization|(image_)?processing)_\w+\.py"
    rf"|{_TEMPLATES}/[^/]+\.jinja"
)


def is_asset_name(name: str) -> bool:
    return name == ADAPTER_CONFIG or _ASSET.fullmatch(name) is not None


@dataclass
class Assets:
    files: dict[str, File] = field(default_factory=dict)  # by name in the export
    config: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)
    adapter_config: tuple[File, bytes] | None = None  # parsed only if it is needed

    def for_adapter(self) -> Assets:
        """Without the model's own config, beside which a loader would look for the model's weights."""
        if self.adapter_config is None:
            raise NotFound(
                f"No {ADAPTER_CONFIG} lies beside the checkpoint, and the weights do not tell its settings, such as "
                "lora_alpha. Give the folder that has it with --assets-from DIR; `peft_config.save_pretrained(DIR)` "
                "writes one.",
                "assets_not_found",
            )
        file, text = self.adapter_config
        files = {name: asset for name, asset in self.files.items() if name not in (CONFIG, _GENERATION_CONFIG)}
        return Assets({**files, ADAPTER_CONFIG: file}, parse_object(text, file))

    def plan(self, dtype: DType) -> list[PlannedFile]:
        return [
            PlannedFile(name, render(_with_dtype(self.config, dtype)))
            if name == CONFIG and self.config is not None
            else PlannedFile.copy(name, file)
            for name, file in sorted(self.files.items())
        ]


def find_assets(store: Store, asset_dirs: Sequence[str], assets_from: str | None = None) -> Assets:
    """Of two files with one name, that in `assets_from` wins, and then the nearer one."""
    assets = Assets()
    if assets_from is not None:
        assets_from = store.absolute(assets_from)
        if store.is_folder(assets_from):
            _collect(store, assets_from, assets)
        if not assets.files and assets.adapter_config is None:
            raise NotFound(
                f"--assets-from {assets_from} is not a folder with a model's config.json, tokenizer files or "
                f"{ADAPTER_CONFIG}. "
                "Give the folder of the model that the run started from.",
                "assets_not_found",
            )
    for folder in asset_dirs:
        _collect(store, folder, assets)
    return assets


def _collect(store: Store, folder: str, assets: Assets) -> None:
    names = _names_in(store, folder) + [f"{_TEMPLATES}/{name}" for name in _names_in(store, f"{folder}/{_TEMPLATES}")]
    for name in filter(is_asset_name, names):
        if name not in assets.files:
            try:
                _take(store, name, store.file(f"{folder}/{name}"), assets)
            except AccessDenied as error:
                assets.warnings.append(f"{name} is left out: {error}")


def _names_in(store: Store, folder: str) -> list[str]:
    try:
        return list(store.listing(folder).files) if store.is_folder(folder) else []
    except AccessDenied:  # a folder above the step may be passable but not readable
        return []


def _take(store: Store, name: str, file: File, assets: Assets) -> None:
    with store.reader() as reader:
        if name == ADAPTER_CONFIG:
            assets.adapter_config = assets.adapter_config or (file, reader.read_document(file) if file.size else b"")
            return
        if name == CONFIG:
            config = parse_object(reader.read_document(file), file)
            if config.keys() & {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}:
                return  # DeepSpeed's settings, under the same name
            assets.config = config
        elif file.size:
            reader.read_start(file, 1)  # refuses a Git LFS pointer
    assets.files[name] = file


def _with_dtype(config: dict[str, Any], dtype: DType) -> dict[str, Any]:
    """from_pretrained believes the config before the weights. transformers 4 reads `torch_dtype`, and 5 `dtype`."""
    corrected = {}
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            value = dtype.full_name
        elif (
            isinstance(value, dict)
            and key != "quantization_config"
            and (key.endswith("_config") or "model_type" in value)
        ):
            value = _with_dtype(value, dtype)
        corrected[key] = value
    return corrected
