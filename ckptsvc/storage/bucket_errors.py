"""Turning obstore's errors, which are only text, into ours."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from obstore import exceptions

from ..errors import AccessDenied, CkptsvcError, NotFound

_TLS = re.compile(r"InvalidCertificate\(.*?\)|InvalidMessage\(.*?\)|AlertReceived\(.*?\)|PeerIncompatible\(.*?\)")
_SYSTEM = re.compile(r'(?:message|error): "([^"]+)"|(TimedOut)')
# A connection that closes before the request is sent, or during one that begins a multipart upload.
_NOT_RETRIED = re.compile(r"kind: Unknown.*hyper::Error\( (?!Parse)|method: POST.*uploads=.*kind: Interrupted")
_CUT_OFF = "the connection was closed"
_IDENTITY_URL = re.compile(r"/latest/api/token|/latest/meta-data/|/computeMetadata/|/metadata/identity/")


class OddKey(AccessDenied):
    """obstore lists no folder with a key like `logs//a`. That is one unreadable folder, and no fault of the network."""


@contextlib.contextmanager
def explaining(bucket: str, where: object, *, missing_is_fault: bool = False) -> Iterator[None]:
    try:
        yield
    except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not missing_is_fault:
            raise
        raise lasting_fault(where, error) or _explained(bucket, where, error) from None


def lasting_fault(where: object, error: Exception) -> CkptsvcError | None:
    """For the faults that obstore retries although waiting does not help."""
    cause, details = _parts(error)
    if tls := _TLS.search(details):
        return CkptsvcError(
            f"{where}: TLS failed with {re.sub(r'[^A-Za-z0-9.:]+', ' ', tls[0]).strip()[:200]} ({cause}). Check the "
            "endpoint. For a private certificate authority, name its PEM file in AWS_CA_BUNDLE or SSL_CERT_FILE.",
            "bucket_error",
        )
    if _IDENTITY_URL.search(failed_url(error)):
        return CkptsvcError(
            f"{where}: no credentials are set, and this machine gave no identity of its own ({cause}). Set the "
            "bucket's credentials.",
            "bucket_error",
        )
    return None


def is_cut_off(error: CkptsvcError) -> bool:
    """obstore retries most failures, but not all that a restart of the server causes."""
    return error.code == "bucket_error" and ("response body" in str(error) or _CUT_OFF in str(error))


def failed_url(error: BaseException) -> str:
    found = re.search(r"Error performing [A-Z]+ (\S+)", str(error))
    return found[1] if found else ""


def _explained(bucket: str, where: object, error: Exception) -> CkptsvcError:
    cause, details = _parts(error)
    if isinstance(error, FileNotFoundError) or re.search("NoSuchBucket|ContainerNotFound", cause):
        return NotFound(f"There is no bucket {bucket}. Check its name.", "bucket_not_found")
    if "object with invalid path" in cause:
        return OddKey(
            f"{where} cannot be listed ({cause}). Rename or remove the keys there that have an empty, `.` or `..` "
            "part, or a control character."
        )
    denials = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
    if isinstance(error, denials) or re.search("status code: 40[13]", cause):
        return AccessDenied(f"{where}: the bucket refused ({cause}). Check the credentials.")
    if "HTTP error" in cause and _NOT_RETRIED.search(details):
        cause += f": {_CUT_OFF}"
    elif "HTTP error" in cause and (system := _SYSTEM.search(details)):
        cause += f": {system[1] or 'timed out'}"
    return CkptsvcError(
        f"{where}: the request failed ({cause}). Check the endpoint, the region, the credentials and the network, then "
        "try again.",
        "bucket_error",
    )


def _parts(error: Exception) -> tuple[str, str]:
    """The message, and the dump of nested errors that follows it. Only the dump says why a connection failed."""
    text = re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", str(error))  # a query may hold a signature
    message, _, details = " ".join(text.split()).partition(" Debug source")
    return message[:400], details
