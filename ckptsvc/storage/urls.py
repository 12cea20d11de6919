"""Telling a bucket's URL from a local path, and giving each one spelling."""

import os
import posixpath

from ..errors import UsageError
from . import hub

_SCHEMES = ("s3://", "gs://", "az://")


def is_url(path: str) -> bool:
    return path.startswith(_SCHEMES)


def split(url: str) -> tuple[str, str]:
    """The bucket's URL and the key, from which `..` cannot lead into another bucket."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", posixpath.normpath("/" + key.lstrip("/"))[1:]


def absolute(path: str) -> str:
    if is_url(path):
        bucket, key = split(path)
        if bucket in _SCHEMES:
            raise UsageError(f"{path} names no bucket. Write it as {bucket}BUCKET/FOLDER.")
        return f"{bucket}/{key}" if key else bucket
    if "://" in path:
        raise UsageError(f"{path} is a URL of a kind that ckptsvc cannot reach. Use {', '.join(_SCHEMES)} or a path.")
    return os.path.abspath(path)


def absolute_source(path: str) -> str:
    """For a path that is only read, and so may name a model on the Hugging Face Hub."""
    return path if path.startswith(hub.SCHEME) else absolute(path)


def resolved(path: str) -> str:
    """The one name of whatever `path` leads to."""
    return absolute(path) if is_url(path) else os.path.realpath(path)


def lies_in(path: str, folder: str) -> bool:
    return os.path.join(resolved(path), "").startswith(os.path.join(resolved(folder), ""))
