"""What `batch` notes in a bucket about each export there, for a batch on another machine.

A disk needs none, because the job database lies in the output folder.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from dataclasses import replace

from ..errors import DamagedCheckpoint
from ..storage import Store, urls, writing
from .model import Item, Result

_VERSION = 1


def write(root: str, source: str, output: str, result: Result) -> None:
    receipt = {"version": _VERSION, "source": source, "files": result.files}
    receipt |= {"input_version": result.input_version, "output_version": result.output_version}
    data = json.dumps(receipt).encode()
    writing.upload(_url(root, output), len(data), lambda: (memoryview(part) for part in [data]))


def read(root: str, item: Item) -> Item | None:
    """The item that last succeeded in writing this one's output. None also if its receipt is of an unknown kind."""
    if not urls.is_url(root):
        return None
    store = Store()
    with contextlib.suppress(DamagedCheckpoint, LookupError, TypeError, ValueError), store.reader() as reader:
        receipt = json.loads(reader.read_document(store.file(_url(root, item.output))))
        if receipt["version"] == _VERSION:
            result = Result(dict(receipt["files"]), [], str(receipt["input_version"]), str(receipt["output_version"]))
            return replace(item, source=str(receipt["source"]), state="succeeded", result=result)
    return None


def _url(root: str, output: str) -> str:
    return f"{root}/.ckptsvc/{hashlib.sha256(os.fsencode(output)).hexdigest()[:32]}.json"
