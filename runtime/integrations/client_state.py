"""Objects that trainers put into `client_state`. DeepSpeed pickles them, and the runtime's checkpoints hold no pickle.

Each known kind is saved as a dict with one key, which names the kind, and is rebuilt from it when loaded.
"""

from argparse import Namespace
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptsvc.wording import some

from ..log import warn


class _Kind(NamedTuple):
    cls: type
    to_plain: Callable[[Any], Any]
    rebuild: Callable[[Any], Any]


def _dtype(name: str) -> torch.dtype:
    return {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}[name]


# The keys are stored in checkpoints, so they never change.
_KINDS = {
    "<argparse.Namespace>": _Kind(Namespace, vars, lambda fields: Namespace(**fields)),
    "<types.SimpleNamespace>": _Kind(SimpleNamespace, vars, lambda fields: SimpleNamespace(**fields)),
    "<pathlib.Path>": _Kind(Path, str, Path),
    "<set>": _Kind(set, list, set),
    "<datetime.timedelta>": _Kind(timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda t: timedelta(*t)),
    "<torch.dtype>": _Kind(torch.dtype, str, _dtype),
    "<torch.device>": _Kind(torch.device, str, torch.device),
}
_PLAIN = (type(None), bool, int, float, str, bytes)
# Lightning records a module's constructor arguments under these keys, and does not read them to resume.
_NOT_NEEDED_TO_RESUME = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")


def encode(state: Any) -> Any:
    """Unknown objects are left in place for the save to refuse, except among Lightning's hyperparameters."""
    if not isinstance(state, dict):
        return state
    described: list[str] = []

    def describe(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray | np.generic):
            return value
        described.append(type(value).__name__)
        return repr(value)

    encoded = {
        key: _encode(value, describe if key in _NOT_NEEDED_TO_RESUME else lambda unknown: unknown)
        for key, value in state.items()
    }
    if described:
        warn(f"Hyperparameters of these types are saved as text, since nothing is pickled: {some(described)}.")
    return encoded


def _encode(value: Any, unknown: Callable[[Any], Any]) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping):
        return {key: _encode(item, unknown) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_encode(item, unknown) for item in value)
    for name, kind in _KINDS.items():
        if isinstance(value, kind.cls):
            return {name: _encode(kind.to_plain(value), unknown)}
    return unknown(value)


def decode(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(decode, value))
    if type(value) is not dict:
        return value
    decoded = {key: decode(item) for key, item in value.items()}
    if len(decoded) == 1 and (name := next(iter(decoded))) in _KINDS:
        return _KINDS[name].rebuild(decoded[name])
    return decoded
