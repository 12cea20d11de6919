"""Settings files that people write, such as a DeepSpeed config: JSON, or Hjson as DeepSpeed itself reads it."""

import contextlib
import json
from typing import Any

from .errors import UsageError
from .storage import Store

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
# Text that was copied from a web page has invisible characters, which Hjson would take as part of a key.
_INVISIBLE = str.maketrans("\u00a0\u200b\ufeff\x1a", "    ")


def read_settings(store: Store, path: str, option: str) -> dict[str, Any]:
    """The JSON object in the file that `option` names."""
    path = store.absolute(path)
    if not store.exists(path) or store.is_folder(path):
        raise UsageError(f"{option} {path} is not a file. Check the path.")
    file = store.file(path)
    with store.reader() as reader:
        settings = parse_settings(reader.read_document(file) if file.size else b"", path)
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must hold a JSON object, in curly braces.")
    return settings


def parse_settings(data: bytes, path: str) -> Any:
    import charset_normalizer  # both are imported here, because most commands read no settings
    import hjson

    text = str(charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=100).best() or "")
    try:
        with contextlib.suppress(json.JSONDecodeError):  # Hjson would read Infinity as a string, and 1.0 as 1
            return json.loads(text, object_pairs_hook=_checked_object)
        settings = hjson.loads(text.translate(_INVISIBLE), object_pairs_hook=_checked_object)
    except hjson.HjsonDecodeError as error:
        raise UsageError(
            f"{path} is not valid JSON or Hjson: {error.msg} at line {error.lineno}, column {error.colno}. "
            "Check the braces and quotes, and write true, false and null in lower case."
        ) from error
    except (IndexError, OverflowError):
        raise UsageError(f"{path} has a /* comment that is never closed, or a number that is too large.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply. It should hold a few settings.") from None
    if settings == {} and "{" not in text:
        raise UsageError(f"{path} is empty. It should hold a JSON object.")
    return settings


def _checked_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    block: dict[str, Any] = {}
    for key, value in pairs:
        if key.startswith(("\u201c", "\u201d", "\u2018")):  # Hjson would keep the quotes as part of the key
            raise UsageError(f"The key {key} is in curly quotes. Use straight double quotes.")
        if key in block and not key.startswith(("_", "//", "#")):
            raise UsageError(f"The file sets {key} twice in one block. Remove one of the two.")
        block[key] = value
    return block
