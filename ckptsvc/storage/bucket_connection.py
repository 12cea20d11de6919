"""How obstore reaches one bucket: credentials, region, proxy, certificates, time limits and retries."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from obstore import exceptions
from obstore.store import from_url

from ..errors import UsageError
from . import credentials
from .bucket_errors import explaining, failed_url, lasting_fault
from .waiting import configured_seconds

if TYPE_CHECKING:
    import httpx
    from obstore.store import ObjectStore

VARIABLES = ("AWS_", "GOOGLE_", "CLOUDSDK_CONFIG", "AZURE_", "AZURITE_", "CKPTSVC_BUCKET_")
REQUEST_SECONDS = 600
_RETRY_SECONDS = 120
_BACKOFF = {"init_backoff": timedelta(milliseconds=100), "max_backoff": timedelta(seconds=5), "base": 2}
_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
# obstore reads these from variables such as AWS_PROXY_URL, but drops them all when it is given any option.
_CLIENT_OPTION = re.compile(
    "ALLOW_(HTTP|INVALID_CERTIFICATES)|(CONNECT_|READ_|POOL_IDLE_)?TIMEOUT|DEFAULT_CONTENT_TYPE|HTTP[12]_ONLY"
    "|HTTP2_KEEP_ALIVE_(INTERVAL|TIMEOUT|WHILE_IDLE)|HTTP2_MAX_FRAME_SIZE|POOL_MAX_IDLE_PER_HOST"
    "|PROXY_(URL|CA_CERTIFICATE|EXCLUDES)|RANDOMIZE_ADDRESSES|USER_AGENT"
)
_TRIAL_KEY = ".ckptsvc-trial"


class Connection:
    def __init__(self, url: str, environment: Mapping[str, str]) -> None:
        self._url = url
        self._variables = variables = {name: value for name, value in environment.items() if value}
        self._retrying = _retrying(variables)
        self._access = credentials.access_to(url, variables)
        self._config = dict(self._access.config)
        prefix = _PREFIXES[url[:2]]
        own = {name.removeprefix(prefix): value for name, value in variables.items() if name.startswith(prefix)}
        # Whoever names a plain endpoint means to use it.
        allow_http = any("http://" in str(value) for value in (*variables.values(), *self._config.values()))
        self._options: dict[str, Any] = {"timeout": timedelta(seconds=REQUEST_SECONDS), "allow_http": allow_http}
        self._options |= {name.lower(): value for name, value in own.items() if _CLIENT_OPTION.fullmatch(name)}
        if self._access.ca_bundle:
            self._options["root_certificate"] = _certificates(self._access.ca_bundle)
        endpoint = self._config.get("endpoint") or own.get("ENDPOINT_URL") or own.get("ENDPOINT") or ""
        has_keys = self._access.provider or "ACCESS_KEY_ID" in own
        if not (has_keys and endpoint.startswith("http://")):
            self._try_once()

    def client(self, **defaults: timedelta) -> ObjectStore:
        return self._client(defaults | self._options, self._retrying)

    def pauses(self) -> Iterator[float]:
        """The seconds to wait before each retry that we make ourselves, within the same limits as obstore's."""
        deadline = time.monotonic() + self._retrying["retry_timeout"].total_seconds()
        for retry in range(self._retrying["max_retries"]):
            if time.monotonic() >= deadline:
                return
            yield min(0.1 * (retry + 1), 5)

    def abort_upload(self, error: BaseException) -> None:
        """obstore aborts a multipart upload, unless one of its last parts fails. Only S3's is aborted here."""
        address, _, query = failed_url(error).partition("?")
        upload = re.search(r"uploadId=[^&]+", query)
        if not (upload and "partNumber=" in query and self._url.startswith("s3://")):
            return
        with contextlib.suppress(Exception):  # the upload's own error is the one to report
            from botocore.auth import S3SigV4Auth
            from botocore.awsrequest import AWSRequest

            named = self._variables.get("AWS_REGION") or self._variables.get("AWS_DEFAULT_REGION")
            region = self._config.get("region") or named or "us-east-1"
            request = AWSRequest("DELETE", f"{address}?{upload[0]}")
            S3SigV4Auth(credentials.aws_keys(self._access, self._variables), "s3", region).add_auth(request)
            self._send("DELETE", request.url, dict(request.headers))

    def _client(self, options: dict[str, Any], retrying: dict[str, Any]) -> ObjectStore:
        config = self._config | {"client_options": options, "retry_config": retrying}
        with explaining(self._url, self._url):
            return from_url(self._url, credential_provider=self._access.provider, **config)  # type: ignore[arg-type]

    def _try_once(self) -> None:
        """Finds the bucket's region, and the faults that would otherwise be retried for minutes."""
        options = self._options | {"timeout": timedelta(seconds=10)}
        try:
            self._client(options, self._retrying | {"max_retries": 2}).head(_TRIAL_KEY)
        except (exceptions.BaseError, FileNotFoundError) as error:
            if fault := lasting_fault(self._url, error):
                raise fault from None
            if self._url.startswith("s3://") and re.search("redirect without LOCATION|status code: 400", str(error)):
                self._ask_for_region(failed_url(error).removesuffix(_TRIAL_KEY))

    def _ask_for_region(self, address: str) -> None:
        """S3 names it in a header of any answer, and obstore shows no headers."""
        import httpx

        with contextlib.suppress(httpx.HTTPError):
            region = self._send("HEAD", address, {}).headers.get("x-amz-bucket-region", "")
            if re.fullmatch(r"[\w-]+", region):
                self._config["region"] = region

    def _send(self, method: str, address: str, headers: dict[str, str]) -> httpx.Response:
        import ssl

        import httpx

        trusted = ssl.create_default_context()
        if self._access.ca_bundle:
            trusted.load_verify_locations(os.path.expanduser(self._access.ca_bundle))
        verify = not credentials.is_true(self._options.get("allow_invalid_certificates")) and trusted
        return httpx.request(method, address, headers=headers, verify=verify, proxy=self._options.get("proxy_url"))


def _retrying(variables: Mapping[str, str]) -> dict[str, Any]:
    seconds = configured_seconds("CKPTSVC_BUCKET_RETRY_SECONDS", _RETRY_SECONDS)
    retries = variables.get("CKPTSVC_BUCKET_RETRIES", "1000000")
    if not retries.isdecimal():
        raise UsageError(f"CKPTSVC_BUCKET_RETRIES takes a whole number, not {retries!r}.")
    return {"max_retries": int(retries), "backoff": _BACKOFF, "retry_timeout": timedelta(seconds=seconds)}


def _certificates(path: str) -> bytes:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path} (AWS_CA_BUNDLE): {error.strerror}. Correct it or unset it.") from None
    if b"BEGIN CERTIFICATE" not in data:
        raise UsageError(f"{path} (AWS_CA_BUNDLE) holds no certificate in PEM format. Name a file that does.")
    return data
