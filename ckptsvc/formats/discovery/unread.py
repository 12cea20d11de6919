"""The error for a path without a checkpoint that ckptsvc reads. Other well-known formats are named in it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from ...errors import AccessDenied, CkptsvcError, NotFound
from ...storage import Store
from ...wording import some

_SAVE_AS_SAFETENSORS = "Load it with the library that wrote it, and save its state dict with safetensors."
_SAVE_WHOLE = "Save it with torch.distributed.checkpoint. If that file holds the whole model, rename it to model.pt."
_MOST_FOLDERS = 200
_DEEPEST = 3
# A pattern for the end of a file's path, the format, and what to do. The first match is reported.
_FORMATS = (
    (r"pytorch_model_fsdp(_\d+)?_rank\d+\.bin", "Accelerate's per-rank FSDP files", "Save with SHARDED_STATE_DICT."),
    (r"consolidated\.\d+\.pth", "a checkpoint in Meta's Llama layout", "Use the conversion script in transformers."),
    (r"\.zarray", "a checkpoint in the zarr format", _SAVE_AS_SAFETENSORS),
    (r"_CHECKPOINT_METADATA|manifest\.ocdbt", "an Orbax checkpoint", _SAVE_AS_SAFETENSORS),
    (r"[^/]+\.nemo", "a NeMo archive", _SAVE_AS_SAFETENSORS),
    (r"[^/]+\.gguf", "a GGUF model", "Give the model that it was converted from."),
    (r"[^/]+\.onnx", "an ONNX model", "Give the model that it was converted from."),
    (r"[^/]+\.(msgpack|h5|keras|data-\d+-of-\d+)", "a Flax or TensorFlow checkpoint", _SAVE_AS_SAFETENSORS),
    (r"(?!optim|rng_|extra_)[^/]*rank[-_]?\d+[^/]*\.(pth?|bin|ckpt)", "one rank's torch.save file", _SAVE_WHOLE),
)


def no_checkpoint(store: Store, path: str) -> CkptsvcError:
    is_folder = store.is_folder(path)
    files = list(_files_below(store, path)) if is_folder else [path]
    for pattern, format, advice in _FORMATS:
        if found := next((file for file in files if re.fullmatch(pattern, os.path.basename(file))), None):
            subject = f"{path} holds {format} ({os.path.relpath(found, path)})" if is_folder else f"{path} is {format}"
            # Programs already know this code for a path that cannot be opened.
            return NotFound(f"{subject}, which this release does not read. {advice}", "checkpoint_not_found")
    looked_for = (
        "ckptsvc reads the shards of DeepSpeed, Megatron, verl, PyTorch DCP and its runtime, safetensors, and "
        "models in torch.save files (.pt, .pth, .ckpt, pytorch_model.bin)."
    )
    if not is_folder:
        return NotFound(f"{path} is neither a shard nor a model file. {looked_for}", "checkpoint_not_found")
    contents = f"It has {some((os.path.relpath(file, path) for file in files), 4)}" if files else "It has no files"
    return NotFound(f"{path} holds no checkpoint. {contents}. {looked_for}", "checkpoint_not_found")


def _files_below(store: Store, folder: str) -> Iterator[str]:
    pending = [(folder, 0)]
    for path, depth in pending:
        with contextlib.suppress(NotFound, AccessDenied):
            listing = store.listing(path)
            yield from map(listing.child, listing.files)
            if depth < _DEEPEST:
                visible = (name for name in listing.folders if not name.startswith("."))
                pending += [(listing.child(name), depth + 1) for name in visible][: _MOST_FOLDERS - len(pending)]
