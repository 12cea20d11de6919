"""Files that trainers write beside their shards: `latest`, the Trainer's trainer_state.json, an index, a config."""

import contextlib
import json
import os
from collections.abc import Iterable
from typing import Any

from ..documents import parse_object
from ..errors import AccessDenied, CkptsvcError, DamagedCheckpoint, Unsupported
from ..storage import File, Reader, Store, damaged

LATEST = "latest"
LATEST_ITERATION = "latest_checkpointed_iteration.txt"  # Megatron's and verl's: a step number, or `release`
TRAINER_STATE = "trainer_state.json"
_LONGEST_TAG = 4096


def read_tag(store: Store, path: str) -> str:
    """The step that a `latest` file names. People edit it, so it may be UTF-8 or UTF-16, with or without a BOM."""
    file = store.file(path)
    with store.reader() as reader:
        raw = reader.read_start(file, _LONGEST_TAG) if file.size else b""
    return raw.decode(json.detect_encoding(raw), "replace").strip()


def read_trainer_state(store: Store, folder: str) -> dict[str, Any]:
    """Empty if the file is absent or unreadable. The Trainer writes it last, and the weights do not depend on it."""
    path = os.path.join(folder, TRAINER_STATE)
    if not (store.is_folder(folder) and store.exists(path)):
        return {}
    try:
        with store.reader() as reader:
            return parse_object(reader.read_document(file := store.file(path)), file)
    except (AccessDenied, DamagedCheckpoint, Unsupported):
        return {}


def read_weight_map(index: File, reader: Reader, suffix: str) -> dict[str, list[str]]:
    """The names that an index places in each of its shards."""
    weight_map = parse_object(reader.read_document(index), index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged(index, "has no weight_map")
    by_file: dict[str, list[str]] = {}
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or not name.endswith(suffix) or "/" in name or not name.isprintable():
            raise damaged(index, f"places {tensor} in {name!r}, which is not a {suffix[1:]} file of its own folder")
        by_file.setdefault(name, []).append(tensor)
    return dict(sorted(by_file.items()))


def read_model_config(store: Store, folders: Iterable[str]) -> tuple[File, dict[str, Any]] | None:
    """The first config.json of a transformers model in these folders. One that cannot be read is passed over."""
    for path in (os.path.join(folder, "config.json") for folder in folders):
        with contextlib.suppress(CkptsvcError), store.reader() as reader:
            if "model_type" in (config := parse_object(reader.read_document(file := store.file(path)), file)):
                return file, config
    return None
