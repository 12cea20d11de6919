"""Finding an adapter's base model among the served checkpoints."""

import os

from .registry import Entry, Registry


def served_under_name(registry: Registry, name: str) -> list[Entry]:
    """Those that `base_model_name_or_path` may mean, as the end of a path or as a name on the Hugging Face Hub."""
    ending, in_cache = f"/{os.path.normpath(name).lstrip('/')}", f"/models--{name.replace('/', '--')}/snapshots/"
    return [entry for entry in registry.entries() if entry.step.path.endswith(ending) or in_cache in entry.step.path]
