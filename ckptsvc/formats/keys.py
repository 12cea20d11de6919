"""Errors and warnings about the `key` option, which chooses one of a checkpoint's state dicts or models."""

from collections.abc import Iterable

from ..errors import NotFound
from ..wording import option, some

DEFAULT_KEY = "model"  # accepted for any checkpoint that holds one model


def choices(keys: Iterable[str]) -> str:
    return some((option("key", key) for key in keys), 12)


def ambiguous_model(path: str, keys: Iterable[str]) -> NotFound:
    return NotFound(f"{path} holds several models. Choose one: {choices(keys)}.", "ambiguous_source", option="key")


def unknown_key(path: str, key: str, keys: Iterable[str]) -> NotFound:
    message = f"{path} holds no state dict or model called {key!r}. The choices are: {choices(keys)}."
    return NotFound(message, "key_not_found", option="key")


def other_models_warning(taken: str, others: Iterable[str]) -> str:
    return f"The checkpoint holds several models, and {taken!r} was taken. To read another: {choices(others)}."
