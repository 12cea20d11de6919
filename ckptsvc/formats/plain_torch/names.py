"""Which torch.save files hold a model or its optimizer, by their names."""

from __future__ import annotations

import os
import re

from ...catalog import Catalog
from ...storage import Listing, Store

INDEX_SUFFIX = ".bin.index.json"
MODEL, ADAPTER, DIFFUSERS_MODEL = "pytorch_model", "adapter_model", "diffusion_pytorch_model"
WEIGHT_STEMS = (MODEL, ADAPTER, DIFFUSERS_MODEL)
FILE_SUFFIXES = (".bin", ".pt", ".pth")
_STEMS = (*WEIGHT_STEMS, "pytorch_model_fsdp")  # in the order of preference
HUGGING_FACE = re.compile(
    rf"(?P<stem>{'|'.join(_STEMS)})(-(?P<number>[0-9]{{5}})-of-(?P<count>[0-9]{{5}}))?\.bin(\.index\.json)?"
)
_SAVE = re.compile(r"[^.].*\.(ckpt|pth?|pth\.tar)|.*model.*\.bin")
# The rest of a trainer's state, and files that hold one rank's part of each tensor.
_NO_MODEL = re.compile(
    r"(optim|sched|lr_sched|scaler|rng_state|random_states|extra_state|(latest_)?train_state\.|data\.|meta\.).*"
    r"|consolidated\.[0-9]+\.pth|.*rank[-_]?[0-9]+.*"
)
_USUAL = re.compile(r".*\.ckpt|.*(ckpt|checkpoint|model|step|epoch|iter|weights).*|(best|last|latest|final|ema)\b.*")
_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")
_FIRST_MODEL = re.compile(r"(pytorch_|adapter_|diffusion_pytorch_)?model(_fsdp)?[-.].*")


def may_hold_a_model(name: str) -> bool:
    return bool(stem_of(name) or (_SAVE.fullmatch(name) and not _NO_MODEL.fullmatch(name)))


def is_usual(name: str) -> bool:
    return may_hold_a_model(name) and _USUAL.fullmatch(name) is not None


def stem_of(name: str) -> str | None:
    match = HUGGING_FACE.fullmatch(name)
    return match["stem"] if match else None


def hugging_face_stem(listing: Listing) -> str | None:
    found = set(map(stem_of, listing.files))
    return next((stem for stem in _STEMS if stem in found), None)


def saves(listing: Listing) -> list[str]:
    return list(filter(is_usual, listing.files)) or list(filter(may_hold_a_model, listing.files))


def optimizer_path(store: Store, catalog: Catalog) -> str | None:
    """Only for a model without optimizer state of its own, under the name that trainers give their first model."""
    if catalog.groups or catalog.optimizer_problem or not _FIRST_MODEL.fullmatch(catalog.files[0].name):
        return None
    paths = (os.path.join(os.path.dirname(catalog.files[0].path), name) for name in _OPTIMIZER_FILES)
    return next((path for path in paths if store.allows(path) and store.exists(path)), None)
