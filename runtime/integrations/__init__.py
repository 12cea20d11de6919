"""What other libraries expect of DeepSpeed: transformers, Accelerate, PEFT, TRL and Lightning.

Nothing here takes effect before `replace_deepspeed()`, and no class of torch or of those libraries is changed.
"""

import importlib
import os
import sys
from pathlib import Path

_SEARCH_PATH = str(Path(__file__).with_name("search_path"))
_MARK = "is_ckptsvc_runtime"


def replace_deepspeed() -> None:
    """From here on `import deepspeed` gives the runtime, whether or not DeepSpeed is installed.

    Call it before importing DeepSpeed or a trainer. It also applies to the Python processes that this one starts,
    because launchers such as Lightning's start the other ranks themselves.
    """
    if (imported := sys.modules.get("deepspeed")) is not None:
        if hasattr(imported, _MARK):
            return
        raise _too_late("DeepSpeed is imported already")
    # Without DeepSpeed installed, transformers derives its DeepSpeed config from `object`, and does so only once.
    if getattr(sys.modules.get("transformers.integrations.deepspeed"), "DeepSpeedConfig", None) is object:
        raise _too_late("transformers has already found that DeepSpeed is not installed")
    # The libraries also look for a distribution's metadata, which a folder on the search path can provide.
    sys.path.insert(0, _SEARCH_PATH)
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", _SEARCH_PATH)]
    os.environ["PYTHONPATH"] = os.pathsep.join([_SEARCH_PATH, *others])
    importlib.import_module("deepspeed")


def _too_late(reason: str) -> RuntimeError:
    return RuntimeError(
        f"replace_deepspeed() was called too late: {reason}. Call it before the script's other imports, or start the "
        "script with `-m runtime SCRIPT`."
    )
