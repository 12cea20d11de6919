"""The declared options as a JavaScript module. The page builds its export form, and words its messages, from them."""

import json
from typing import Any

from ...options import OPTIONS, Option
from ...reshard_options import RUN_OPTIONS, applies_to_reshard
from ...wording import front_end, option
from ..parameters import sentence


def module() -> str:
    tables = {
        "OPTIONS": {
            name: _describe(name, it) | {"forReshard": applies_to_reshard(name)} for name, it in OPTIONS.items()
        },
        "RUN_OPTIONS": {name: _describe(name, it) for name, it in RUN_OPTIONS.items()},
    }
    return "".join(f"export const {name} = {json.dumps(table)};\n" for name, table in tables.items())


@front_end("cli")
def _describe(name: str, declared: Option) -> dict[str, Any]:
    kind = "switch" if declared.is_switch else "list" if declared.is_list else "choice" if declared.choices else "text"
    return {
        "name": name,
        "label": declared.label or name.replace("_", " ").capitalize(),
        "help": sentence(declared),
        "flag": option(name),
        "kind": "number" if declared.metavar == "N" else kind,
        "default": declared.default,
        "choices": declared.choices,
        "metavar": declared.metavar,
        "isModel": declared.is_model,
        "needsJob": declared.is_path and not declared.is_model,
    }
