"""The Hugging Face Trainer's trainer_state.json."""

import os
from typing import Any

from ..errors import AccessDenied, DamagedCheckpoint, Unsupported
from ..storage import Store
from .documents import parse_object


def read_trainer_state(store: Store, folder: str) -> dict[str, Any]:
    """Empty if the file is absent or unreadable. The Trainer writes it last, and the weights do not depend on it."""
    path = os.path.join(folder, "trainer_state.json")
    if not (store.is_folder(folder) and store.exists(path)):
        return {}
    try:
        with store.reader() as reader:
            return parse_object(reader.read_document(file := store.file(path)), file)
    except (AccessDenied, DamagedCheckpoint, Unsupported):
        return {}
