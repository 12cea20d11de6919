"""The config, tokenizer and other small files that an export needs to load with `from_pretrained`."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..catalog import DType
from ..documents import parse_object, render
from ..errors import AccessDenied, CkptsvcError, NotFound
from ..formats.asset_names import MODULE_FOLDER, MODULE_WEIGHTS, TEMPLATES, is_asset_name
from ..formats.safetensors.conventions import ADAPTER, ADAPTER_CONFIG, INDEX_SUFFIX, MODEL, SUFFIX
from ..formats.safetensors.header import read_header
from ..options import ExportOptions
from ..planned import PlannedFile
from ..storage import File, Store
from ..storage.snapshot import Snapshot
from ..transforms import Configs
from ..transforms.base import Config, is_diffusers, setting
from ..wording import option, some

CONFIG = "config.json"
MODULES = "modules.json"  # lists the modules of a sentence-transformers model, each with its folder
_GENERATION_CONFIG = "generation_config.json"
_VOCABULARY = re.compile(r"(tokenizer|vocab|tekken)\.json|(vocab|merges)\.txt|.+\.(model|tiktoken|spm)")
_SPECIAL_TOKENS = ("special_tokens_map.json", "added_tokens.json")
_DEEPSPEED_KEYS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_LEVELS_TO_SEARCH = 4  # above the run, for a base model that the adapter's config names by a relative path


@dataclass
class Assets:
    files: dict[str, File] = field(default_factory=dict)  # by name in the export
    configs: Configs = field(default_factory=Configs)
    adapter_config: File | None = None
    warnings: list[str] = field(default_factory=list)

    def or_adapter_config(self, recorded: Mapping[str, Any] | None) -> Assets:
        """With the settings that the checkpoint itself records, if no adapter_config.json was found."""
        if recorded is None or self.adapter_config is not None:
            return self
        return replace(self, configs=replace(self.configs, adapter=recorded))

    def plan(self, options: ExportOptions, derived: Config | None = None) -> list[PlannedFile]:
        """`derived` is written in place of the config.json that was found."""
        files = self.files
        documents = {} if self.configs.model is None or options.adapter else {CONFIG: self.configs.model}
        if derived is not None:
            from ..transforms.architectures.saving import generation_config

            documents[CONFIG] = derived if is_diffusers(derived) else {**derived, "dtype": None}
            if _GENERATION_CONFIG not in files and (generation := generation_config(derived)):
                documents[_GENERATION_CONFIG] = generation
        if options.adapter:
            if self.configs.adapter is None:
                raise NotFound(
                    f"No {ADAPTER_CONFIG} lies beside the checkpoint, and the weights do not tell its settings, such "
                    f"as lora_alpha. Give the folder that has it as {option('assets_from')}. "
                    "`peft_config.save_pretrained(DIR)` writes one.",
                    "assets_not_found",
                    option="assets_from",
                )
            # With the model's config.json in the folder, a loader would look for the model's weights.
            files = {name: file for name, file in files.items() if name not in (CONFIG, _GENERATION_CONFIG)}
            if self.adapter_config is None:
                documents[ADAPTER_CONFIG] = self.configs.adapter
            else:
                files[ADAPTER_CONFIG] = self.adapter_config
        if CONFIG in documents:
            documents[CONFIG] = _with_dtype(dict(documents[CONFIG]), options.float_type)
        return [
            PlannedFile(name, render(documents[name])) if name in documents else PlannedFile.copy(name, files[name])
            for name in sorted({*files, *documents})
        ]


def find_assets(store: Store, folders: Sequence[str], options: ExportOptions, base_dirs: Sequence[str] = ()) -> Assets:
    """`folders` are those beside the checkpoint, nearest first. `assets_from` comes before them, and the base after."""
    # One listing of the step's folder, and one of the run's, tell which of their subfolders exist.
    search = _Search(Snapshot.of(store))
    given = None if options.assets_from is None else store.absolute(options.assets_from, with_weights=False)
    if given is not None:
        search.add_folder(given, has_this_step=given in folders[:1])
        if not search.files:
            raise NotFound(
                f"{given} is not a folder with a model's config.json, tokenizer files or {ADAPTER_CONFIG}. Give the "
                f"folder of the model that the run started from as {option('assets_from')}.",
                "assets_not_found",
                option="assets_from",
            )
    given_config: Mapping[str, Any] | None = search.config
    for folder in folders:
        search.add_folder(folder, has_this_step=folder == folders[0])
    adapter_file = search.files.pop(ADAPTER_CONFIG, None)
    if base_dirs:
        of_base = find_assets(store, base_dirs, ExportOptions())
        search.add_base(of_base)
        given_config = of_base.configs.model or given_config
    configs = Configs(search.config)
    if options.to == "hf":
        tokenizer = search.files.get("tokenizer.json") if search.config is None else None
        saved_names = _saved_model_names(store, [*([given] if given else []), *base_dirs, *folders])
        configs = Configs(search.config, saved_names, tokenizer and _token_count(_read_object(store, tokenizer)))
    if (options.adapter or options.merge_lora) and adapter_file is not None:
        adapter = _read_object(store, adapter_file)
        base = adapter.get("base_model_name_or_path")
        base = base if isinstance(base, str) else None
        base_config = given_config or _base_config(store, base, folders)
        configs = replace(
            configs,
            adapter=adapter,
            base_model_name=base,
            base_model=base_config,
            saved_adapter=_saved_adapter_names(store, folders),
        )
    return Assets(search.files, configs, adapter_file, search.warnings)


def is_module_folder(store: Store, path: str) -> bool:
    """Whether this is a part of a sentence-transformers model, such as 2_Dense, and not a model of its own."""
    parent, name = os.path.split(path)
    return re.fullmatch(MODULE_FOLDER, name) is not None and store.exists(f"{parent}/{MODULES}")


class _Search:
    """Collects assets from one folder after another. The first file of each name is kept."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.files: dict[str, File] = {}
        self.config: dict[str, Any] | None = None
        self.warnings: list[str] = []

    def add_folder(self, folder: str, has_this_step: bool) -> None:
        had_modules = MODULES in self.files
        self._add(folder, [*self._files_in(folder), *self._files_in(folder, TEMPLATES)])
        if MODULES in self.files and not had_modules:
            self._add_modules(folder, has_this_step)

    def add_base(self, base: Assets) -> None:
        """A run's own tokenizer is not mixed with the base's files, which lack any tokens that the run added."""
        has_tokenizer = "tokenizer_config.json" in self.files and any(map(_VOCABULARY.fullmatch, self.files))
        for name, file in base.files.items():
            if not (has_tokenizer and (_VOCABULARY.fullmatch(name) or name in _SPECIAL_TOKENS)):
                self.files.setdefault(name, file)
        self.config = self.config or (None if base.configs.model is None else dict(base.configs.model))
        self.warnings += base.warnings

    def _add_modules(self, folder: str, has_this_step: bool) -> None:
        """Weights, such as a Dense module's, are copied only from the folder that the model itself is read from."""
        with self._store.reader() as reader:
            text = reader.read_document(self.files[MODULES])
        try:
            paths = [path for module in json.loads(text) if (path := os.path.normpath(module["path"])) != "."]
        except (ValueError, TypeError, KeyError, RecursionError):  # another program's file of the same name
            del self.files[MODULES]
            return
        left_out = [f"{path}/" for path in paths if not re.fullmatch(MODULE_FOLDER, path)]
        for path in (path for path in paths if re.fullmatch(MODULE_FOLDER, path)):
            for name in self._files_in(folder, path):
                if is_asset_name(name) and (has_this_step or not re.search(MODULE_WEIGHTS, name)):
                    self._add(folder, [name])
                elif not os.path.basename(name).startswith("."):
                    left_out.append(name)
        if left_out:
            self.warnings.append(
                f"The export lacks {some(left_out)}, which sentence-transformers needs to load it. Copy what is "
                f"missing from a model that was saved at the same step, such as {folder} if it was."
            )

    def _files_in(self, folder: str, subfolder: str = "") -> list[str]:
        path = f"{folder}/{subfolder}" if subfolder else folder
        try:
            names = self._store.listing(path).files if self._store.is_folder(path) else ()
        except AccessDenied:  # a folder above the step may be searchable but not readable
            return []
        return [os.path.join(subfolder, name) for name in names]

    def _add(self, folder: str, names: list[str]) -> None:
        for name in names:
            if is_asset_name(name) and name not in self.files:
                try:
                    self._add_file(name, self._store.file(f"{folder}/{name}"))
                except AccessDenied as error:
                    self.warnings.append(f"{name} is left out: {error}")

    def _add_file(self, name: str, file: File) -> None:
        if name == CONFIG:
            config = _read_object(self._store, file)
            if config.keys() & _DEEPSPEED_KEYS:  # DeepSpeed's config, under the same name
                return
            self.config = config
        elif file.size:
            with self._store.reader() as reader:
                reader.read_start(file, 1)  # refuses a Git LFS pointer
        self.files[name] = file


def _read_object(store: Store, file: File) -> dict[str, Any]:
    with store.reader() as reader:
        return parse_object(reader.read_document(file), file)


def _base_config(store: Store, base: str | None, folders: Sequence[str]) -> dict[str, Any] | None:
    """A relative path starts at the trainer's working folder, which is usually the run's folder or one above it."""
    if not base or not base.isprintable() or "://" in base or not folders:
        return None
    folder = folders[-1]
    for _ in range(_LEVELS_TO_SEARCH):
        with contextlib.suppress(CkptsvcError):
            return _read_object(store, store.file(store.absolute(os.path.join(folder, base, CONFIG))))
        folder = os.path.dirname(folder)
    return None


def _saved_adapter_names(store: Store, folders: Sequence[str]) -> frozenset[str] | None:
    for folder in folders:
        with contextlib.suppress(CkptsvcError), store.reader() as reader:
            return frozenset(read_header(store.file(f"{folder}/{ADAPTER}{SUFFIX}"), reader).tensors)
    return None


def _saved_model_names(store: Store, folders: Sequence[str]) -> frozenset[str]:
    for folder in folders:
        with contextlib.suppress(CkptsvcError), store.reader() as reader:
            return frozenset(read_header(store.file(f"{folder}/{MODEL}{SUFFIX}"), reader).tensors)
        with contextlib.suppress(CkptsvcError):
            weight_map = _read_object(store, store.file(f"{folder}/{MODEL}{INDEX_SUFFIX}")).get("weight_map")
            return frozenset(weight_map if isinstance(weight_map, dict) else ())
    return frozenset()


def _token_count(tokenizer: dict[str, Any]) -> int | None:
    """A Unigram model lists its tokens. The other models map them to ids."""
    vocabulary = setting(tokenizer, "model.vocab")
    try:
        ids = vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary))
        return int(max([*ids, *(token["id"] for token in tokenizer.get("added_tokens") or ())])) + 1
    except (TypeError, ValueError, KeyError):
        return None


def _with_dtype(config: dict[str, Any], dtype: DType) -> dict[str, Any]:
    """from_pretrained casts the weights to the config's dtype. transformers 4 reads `torch_dtype`, and 5 `dtype`."""
    corrected = {}
    for key, value in config.items():
        is_sub_config = isinstance(value, dict) and (key.endswith("_config") or "model_type" in value)
        if key in ("dtype", "torch_dtype"):
            value = dtype.full_name
        elif is_sub_config and key != "quantization_config":
            value = _with_dtype(value, dtype)
        corrected[key] = value
    return corrected
