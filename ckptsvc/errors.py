"""Every error that ckptsvc raises on purpose. Each message names the cause and what to do.

CkptsvcError
├── UsageError          the arguments make no sense, whatever the checkpoint
├── NotFound            no such checkpoint, step, parameter, state or file
├── AccessDenied        unreadable, or outside the served roots
├── DamagedCheckpoint   a file is missing, cut, corrupt or from another save
│   └── FilesAbsent     internal: it lists the missing files for `verify`
├── Unsupported         an intact checkpoint in a layout, or of a size, that this release does not read
├── ExportRefused       the export would be incomplete or ambiguous
├── ModelMismatch       a live model or optimizer does not fit the checkpoint, and nothing was loaded
└── OutputError         the output cannot be written, or would replace something
"""

from collections.abc import Iterable

from .wording import inert

_MESSAGE_END = 2000  # characters kept at each end of a long message: it starts with the file and ends with advice


class CkptsvcError(Exception):
    """The message is for people and may change. Programs use the attributes, which are None where they do not apply.

    `code` is a stable identifier. `file` is the path of the file that caused the error, and `rank` the rank that wrote
    it. `option` is the Python keyword of the option to give or change.
    """

    code = "error"

    def __init__(
        self,
        message: str,
        code: str | None = None,
        *,
        file: str | None = None,
        rank: int | None = None,
        option: str | None = None,
    ) -> None:
        if len(message) > 2 * _MESSAGE_END:  # it quotes a checkpoint, whose names may be anything
            message = f"{message[:_MESSAGE_END]} … {message[-_MESSAGE_END:]}"
        super().__init__(inert(message))
        if code is not None:
            self.code = code
        self.file = file
        self.rank = rank
        self.option = option


class UsageError(CkptsvcError):
    code = "invalid_argument"


class NotFound(CkptsvcError):
    code = "not_found"


class NameNotFound(NotFound, KeyError):
    """Internal: from `checkpoint[name]`, where code that treats the checkpoint as a dict expects a KeyError."""

    __str__ = Exception.__str__


class AmbiguousModel(NotFound):
    """Internal: `keys` has every choice, where the message gives only the first few."""

    code = "ambiguous_source"
    keys: tuple[str, ...] = ()


class AccessDenied(CkptsvcError):
    code = "access_denied"


class DamagedCheckpoint(CkptsvcError):
    code = "damaged_checkpoint"
    _step_path: str | None = None  # the step that did not open, for `verify` when it was given a run


class FilesAbsent(DamagedCheckpoint):
    """`files` has the name in `folder` and the rank of every missing file. The message gives only the first few."""

    code = "shard_missing"

    def __init__(
        self,
        message: str,
        code: str | None = None,
        *,
        files: Iterable[tuple[str, int | None]] = (),
        folder: str | None = None,
    ) -> None:
        self.folder = folder
        self.files = tuple(files)
        file, rank = self.files[0] if self.files else (None, None)
        super().__init__(message, code, file=file, rank=rank)


class Unsupported(CkptsvcError):
    code = "unsupported_layout"


class ExportRefused(CkptsvcError):
    code = "export_refused"


class ModelMismatch(CkptsvcError):
    code = "model_mismatch"


class OutputError(CkptsvcError):
    code = "output_error"
