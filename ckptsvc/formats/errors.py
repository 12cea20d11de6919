"""Errors that several formats raise."""

from collections.abc import Iterable, Sequence

from ..errors import AmbiguousModel, DamagedCheckpoint, FilesAbsent, NotFound, Unsupported
from ..storage import File
from ..wording import counted, option, some

UNREADABLE_TENSOR = "it is a sparse, quantized or otherwise wrapped tensor, which safetensors cannot hold"


def missing_files(folder: str, files: Sequence[tuple[str, int | None]]) -> FilesAbsent:
    """`files` are names, each with its rank."""
    names = some((name if rank is None else f"{name} (rank {rank})" for name, rank in files), 4)
    verb = "is" if len(files) == 1 else "are"
    return FilesAbsent(f"{names} {verb} missing from {folder}. {missing_file_advice()}", files=files, folder=folder)


def missing_file_advice() -> str:
    return (
        f"If other nodes hold files of this step, add their folders with {option('shard_dirs')}. "
        "Otherwise copy what is missing from where it was saved, or use another step."
    )


def wrong_file(file: File, problem: str) -> DamagedCheckpoint:
    advice = "Put back the file that this step wrote, or use another step."
    return DamagedCheckpoint(f"{file} {problem}. {advice}", "shard_mismatch", file=file.path, rank=file.rank)


def unsupported(path: str, layout: str) -> Unsupported:
    return Unsupported(
        f"{path} was saved with {layout}, a layout that this release of ckptsvc does not read. "
        "Load it in the framework that wrote it and save the whole model from there."
    )


def too_new(what: object, version: object, newest: int) -> Unsupported:
    return Unsupported(
        f"{what} has format version {version}, and this release of ckptsvc reads up to version {newest}. "
        "Upgrade ckptsvc.",
        "format_too_new",
    )


DEFAULT_KEY = "model"  # accepted for any checkpoint that holds one model


def choices(keys: Iterable[str]) -> str:
    return some((option("key", key) for key in keys), 12)


def ambiguous_model(path: str, keys: Sequence[str]) -> NotFound:
    error = AmbiguousModel(f"{path} holds several models. Choose one: {choices(keys)}.", option="key")
    error.keys = tuple(keys)
    return error


def unknown_key(path: str, key: str, keys: Iterable[str]) -> NotFound:
    message = f"{path} holds no state dict or model called {key!r}. The choices are: {choices(keys)}."
    return NotFound(message, "key_not_found", option="key")


def other_models_warning(taken: str, others: Iterable[str]) -> str:
    return f"The checkpoint holds several models, and {taken!r} was taken. To read another: {choices(others)}."


def empty_placeholders_warning(names: Sequence[str]) -> str:
    return (
        f"There is nothing in {counted(len(names), 'tensor')}: {some(names, 3)}. Stage 3 writes such "
        "placeholders; its real weights are in the step folder with the shards."
    )
