"""`ckptsvc.Client`: a server's checkpoints and jobs, from Python. httpx and numpy are loaded on first use."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

from .. import errors
from ..catalog import WEIGHT
from ..options import OPTIONS, QUERY_OPTIONS, PathLike, Rows, as_path, as_slice, as_tuple, dtype_name
from ..storage.resumable import ResumableFile
from ..wording import some
from .sinks import MemorySink, Sink

if TYPE_CHECKING:
    import httpx
    from numpy.typing import NDArray

T = TypeVar("T")
Json = dict[str, Any]
Names = str | Iterable[str]
_ERRORS: dict[int, type[errors.CkptsvcError]] = {
    401: errors.AccessDenied,
    403: errors.AccessDenied,
    404: errors.NotFound,
    413: errors.UsageError,
    422: errors.UsageError,
}
_KINDS = {kind.__name__: kind for kind in errors.CkptsvcError.__subclasses__() if kind.__module__ == errors.__name__}
_TRANSIENT = (429, 502, 503, 504)
_MAX_PAUSE_SECONDS = 10


class Client:
    """`token` defaults to CKPTSVC_TOKEN. If the server is busy or down, a request is retried `retries` times.

    It raises the same errors, with the same codes, as the local library.
    """

    def __init__(self, url: str, *, token: str | None = None, timeout: float = 300, retries: int = 6) -> None:
        import httpx

        no_url = errors.UsageError(f"{url!r} is not a server's URL. Write it as http://HOST:PORT.")
        if not url.startswith(("http://", "https://")):
            raise no_url
        token = token or (os.environ.get("CKPTSVC_TOKEN") or os.environ.get("CKPTSVC_READ_TOKEN") or "").split(",")[0]
        if not re.fullmatch("[!-~]*", token := token.strip()):  # httpx's own error would print the token
            raise errors.UsageError("A token is printable ASCII without spaces. Copy it again.")
        headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})
        try:
            self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout)
        except httpx.InvalidURL:
            raise no_url from None
        self._retries = retries

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def checkpoints(self) -> list[Json]:
        """Every step under the server's roots, with its `id` and `health`."""
        return self._all("/v1/checkpoints")

    def summary(self, checkpoint: str, *, key: str | None = None) -> Json:
        """The format, the run's settings, sizes and warnings. `keys` has the choices for `key`."""
        return self._json("GET", _url("checkpoints", checkpoint), {"key": key})

    def models(self, checkpoint: str) -> list[Json]:
        """Each model that was saved at this step, with the `checkpoint` id and the `key` that read it."""
        return self._all(_url("checkpoints", checkpoint, "models"))

    def parameters(self, checkpoint: str, *, key: str | None = None) -> list[Json]:
        """The name, shape, dtype and states of each tensor."""
        return self._all(_url("checkpoints", checkpoint, "parameters"), key=key)

    def describe(self, checkpoint: str, name: str, *, key: str | None = None) -> Json:
        """One parameter, with the fragment map of its weight and of each state."""
        return self._json("GET", _url("checkpoints", checkpoint, "parameters", name), {"key": key})

    def read(
        self, checkpoint: str, name: str, state: str = WEIGHT, *, rows: Rows | None = None, key: str | None = None
    ) -> NDArray[Any]:
        """A weight or one optimizer state, or only `rows` of it. 16-bit floats come as float32."""
        query = {"states": state, "key": key}
        if rows is not None:
            cut = as_slice(rows)
            if cut.step not in (None, 1):
                raise errors.UsageError("Ask for rows without a step.", "invalid_rows", option="rows")
            query["rows"] = ":".join("" if bound is None else str(bound) for bound in (cut.start, cut.stop))
        arrays = self._state(checkpoint, name, query)[0]
        if state not in arrays:  # the route reads "" as all states, and "a,b" as two
            raise errors.NotFound(f"{name} has no state {state!r}. Choose from: {some(arrays)}.", "state_not_found")
        return arrays[state]

    def state(self, checkpoint: str, name: str, *, key: str | None = None) -> Json:
        """`weight` and each optimizer state as arrays, with `step`, `hyperparameters` and any other single values."""
        arrays, metadata = self._state(checkpoint, name, {"key": key})
        return {
            **arrays,
            **json.loads(metadata["scalars"]),
            "step": int(metadata["step"]) if "step" in metadata else None,
            "hyperparameters": json.loads(metadata["hyperparameters"]),
        }

    def verify(self, checkpoint: str, *, key: str | None = None) -> Json:
        """Check every checksum and value. Damage is reported in `verdict` and `findings`, and is not raised."""
        return self._json("GET", _url("checkpoints", checkpoint, "verify"), {"key": key})

    def stats(
        self, checkpoint: str, *, include: Names = (), states: Names = (), sort: str = "outlier", key: str | None = None
    ) -> Json:
        """Statistics of each tensor, as `tensors`. The keywords are those of `ckptsvc.stats`."""
        query = {"include": as_tuple(include), "states": as_tuple(states), "sort": sort, "key": key}
        return self._all_pages(_url("checkpoints", checkpoint, "stats"), "tensors", query)

    def diff(
        self,
        a: str,
        b: str,
        *,
        atol: float = 0.0,
        rtol: float = 0.0,
        include: Names = (),
        states: Names = (),
        key: str | None = None,
        key_a: str | None = None,
        key_b: str | None = None,
        exclude: Names = (),
        top: int | None = None,
    ) -> Json:
        """How each tensor differs, as `tensors`. The keywords are those of `ckptsvc.diff`."""
        query: Json = {"atol": atol, "rtol": rtol, "include": as_tuple(include), "states": as_tuple(states)}
        query |= {"key": key, "key_a": key_a, "key_b": key_b, "exclude": as_tuple(exclude), "top": top}
        return self._all_pages(_url("checkpoints", a, "diff", b), "tensors", query)

    def files(self, checkpoint: str, *, dtype: str = "fp32", allow_missing: bool = False, **options: Any) -> list[Json]:
        """The `name` and `size` of each file that `convert` would write with `optimizer=True`.

        `options` are the other keywords of `convert` that decide what an export holds, except paths. `base` and
        `average_with` take checkpoint ids.
        """
        query = _export_query(dtype=dtype, allow_missing=allow_missing, **options)
        return self._all(_url("checkpoints", checkpoint, "files"), **query)

    def download(
        self,
        checkpoint: str,
        file: str,
        path: PathLike,
        *,
        dtype: str = "fp32",
        allow_missing: bool = False,
        overwrite: bool = False,
        **options: Any,
    ) -> str:
        """Save one of `files` as `path`, or under its own name if `path` is a folder. Returns the file's path.

        The file appears only when it is complete. An interrupted download resumes where it stopped, also in a later
        call, unless the checkpoint has changed. `options` are as for `files`.
        """
        query = _export_query(dtype=dtype, allow_missing=allow_missing, **options)
        return self._save(_url("checkpoints", checkpoint, "files", file), query, file, path, overwrite)

    def submit(
        self,
        checkpoints: Names = (),
        *,
        pattern: str | None = None,
        idempotency_key: str | None = None,
        reshard: Json | None = None,
        **options: Any,
    ) -> Json:
        """Start a job with `convert`'s options, and return it. Retries never start it twice.

        With `reshard`, such as {"world_size": 8} or {"to": "dcp"}, it writes what `ckptsvc.reshard` does.
        """
        body = {"checkpoints": as_tuple(checkpoints), "pattern": pattern, "options": _as_json(options)}
        body |= {} if reshard is None else {"reshard": reshard}
        headers = {"Idempotency-Key": idempotency_key or os.urandom(16).hex(), "Content-Type": "application/json"}
        return self._json("POST", "/v1/jobs", content=json.dumps(body, default=os.fspath), headers=headers)

    def job(self, job: str | Json) -> Json:
        return self._json("GET", _job_url(job))

    def jobs(self) -> list[Json]:
        """The newest first."""
        return self._all("/v1/jobs")

    def wait(self, job: str | Json, *, timeout: float | None = None, check: bool = True) -> Json:
        """Wait for the job to finish, and return it. If `check` is true, raises unless every item succeeded."""
        began = time.monotonic()
        while (found := self.job(job))["state"] in ("queued", "running"):
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"The job {found['id']} is still {found['state']}. Wait again, or cancel it.")
            time.sleep(min(1, 0.05 + waited / 10))
        if check and found["state"] != "succeeded":
            bad = [item for item in found["items"] if item["state"] != "succeeded"]
            first = bad[0]["problem"]["detail"] if bad[0]["problem"] else "It was cancelled."
            raise errors.CkptsvcError(
                f"{len(bad):,} of the {len(found['items']):,} items of job {found['id']} did not succeed. "
                f"{bad[0]['name']}: {first}",
                f"job_{found['state']}",
                **_error_fields(bad[0]["problem"] or {}),
            )
        return found

    def download_result(
        self, job: str | Json, checkpoint: str, file: str, path: PathLike, *, overwrite: bool = False
    ) -> str:
        """As `download`, for a file that a job has written."""
        return self._save(_url("jobs", _job_id(job), "items", checkpoint, "files", file), {}, file, path, overwrite)

    def cancel_job(self, job: str | Json) -> Json:
        return self._json("POST", _job_url(job) + "/cancel")

    def delete_job(self, job: str | Json) -> None:
        """Remove a finished job and its files."""
        self._json("DELETE", _job_url(job))

    def _save(self, url: str, query: Json, name: str, path: PathLike, overwrite: bool) -> str:
        target = as_path(path)
        if os.path.isdir(target) or not os.path.basename(target):
            if os.path.isabs(name) or ".." in name.split("/"):
                raise errors.UsageError(f"{name!r} would lead out of {target}. Give a name from the list of files.")
            target = os.path.join(target, name)
        sink = ResumableFile(target)
        sink.old_files(overwrite)  # refuse before downloading
        with sink:
            self._fetch(url, query, sink)
            sink.publish(overwrite)
        return target

    def _state(self, checkpoint: str, name: str, query: Json) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
        sink = MemorySink()
        self._fetch(_url("checkpoints", checkpoint, "parameters", name, "state"), query, sink)
        return sink.as_safetensors()

    def _size_and_etag_of_tensors(self, checkpoint: str, query: Json) -> tuple[int, str]:
        def attempt() -> tuple[int, str]:
            url = _url("checkpoints", checkpoint, "tensors")
            with self._response("GET", url, query, headers={"Range": "bytes=0-0"}) as response:
                size = response.headers.get("content-range", "").rpartition("/")[2]
                if not size.isdecimal() or "etag" not in response.headers:
                    raise _unexpected_response(response)
                return int(size), response.headers["etag"]

        return self._retrying(attempt)

    def _read_tensors(self, checkpoint: str, query: Json, etag: str, offset: int, buffer: memoryview) -> None:
        wanted = f"{offset}-{offset + len(buffer) - 1}"
        headers = {"Range": f"bytes={wanted}", "If-Match": etag}

        def attempt() -> None:
            with self._response("GET", _url("checkpoints", checkpoint, "tensors"), query, headers=headers) as response:
                is_range = response.headers.get("content-range", "").startswith(f"bytes {wanted}/")
                if not is_range or response.headers.get("etag") != etag:
                    raise _unexpected_response(response)
                done = 0
                for block in response.iter_raw():
                    buffer[done : (done := done + len(block))] = block
                if done < len(buffer):
                    raise _Transient(_unexpected_response(response), 0)

        try:
            self._retrying(attempt)
        except errors.CkptsvcError as error:
            if error.code != "precondition_failed":
                raise
            message = f"The checkpoint {checkpoint} changed on the server while it was open. Open it again."
            raise errors.DamagedCheckpoint(message, "checkpoint_changed") from None

    def _all(self, url: str, **query: Any) -> list[Json]:
        items: list[Json] = self._all_pages(url, "items", query)["items"]
        return items

    def _all_pages(self, url: str, table: str, query: Json) -> Json:
        """Fetch all pages. Returns the first page's fields, with the items of every page under the key `table`."""
        pages = [self._json("GET", url, query)]
        while token := pages[-1]["next_page_token"]:
            pages.append(self._json("GET", url, query | {"page_token": token}))
        about = {key: value for key, value in pages[0].items() if key not in ("items", "next_page_token")}
        return about | {table: [item for page in pages for item in page["items"]]}

    def _json(self, method: str, url: str, query: Json | None = None, **request: Any) -> Json:
        def attempt() -> Json:
            with self._response(method, url, query or {}, **request) as response:
                try:
                    body: Json = json.loads(response.read() or "{}")
                except ValueError:
                    raise _unexpected_response(response) from None
                return body

        return self._retrying(attempt)

    def _fetch(self, url: str, query: Json, sink: Sink) -> None:
        def attempt() -> None:
            # Ask for the last byte again, so that the range is valid even if the download was complete.
            start = max(0, sink.size - 1)
            headers = {"Range": f"bytes={start}-", "If-Range": sink.etag} if start and sink.etag else {}
            with self._response("GET", url, query, headers=headers) as response:
                if "etag" not in response.headers or "content-disposition" not in response.headers:
                    raise _unexpected_response(response)  # such as a proxy's login page
                resumed = response.status_code == 206
                if resumed and not _continues(response, start, sink.etag):
                    sink.restart(0, "")  # a proxy may honour Range but ignore If-Range
                    raise _Transient(_unexpected_response(response), 0)
                sink.restart(start if resumed else 0, response.headers["etag"])
                for block in response.iter_raw():
                    sink.write(block)

        self._retrying(attempt, lambda: sink.size)

    def _retrying(self, attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
        """The count of retries starts again whenever the download has made progress."""
        failures, furthest = 0, progress()
        while True:
            try:
                return attempt()
            except _Transient as transient:
                failures = 1 if progress() > furthest else failures + 1
                furthest = max(furthest, progress())
                if failures > self._retries:
                    raise transient.error from None
                time.sleep(min(_MAX_PAUSE_SECONDS, transient.pause or 0.1 * 2**failures))

    @contextlib.contextmanager
    def _response(self, method: str, url: str, query: Json, **request: Any) -> Iterator[httpx.Response]:
        import httpx

        params = {name: value for name, value in query.items() if value is not None}
        try:
            with self._http.stream(method, url, params=params, **request) as response:
                if not response.is_success:
                    error, pause = _error_of(response), response.headers.get("retry-after", "")
                    transient = response.status_code in _TRANSIENT
                    raise _Transient(error, int(pause) if pause.isdecimal() else 0) if transient else error
                yield response
        except httpx.TransportError as cause:
            message = f"The connection to {self._http.base_url} failed ({cause!r}). Check that the server runs."
            raise _Transient(errors.CkptsvcError(message, "connection_failed"), 0) from None


class _Transient(Exception):
    """A failure that is worth a retry, after `pause` seconds if the server named a time."""

    def __init__(self, error: errors.CkptsvcError, pause: float) -> None:
        self.error = error
        self.pause = pause


def _continues(response: httpx.Response, start: int, etag: str) -> bool:
    """Whether the response has all the remaining bytes, and the same ETag."""
    match = re.fullmatch(r"bytes ([0-9]+)-([0-9]+)/([0-9]+)", response.headers.get("content-range", ""))
    is_rest = match is not None and (int(match[1]), int(match[2]) + 1) == (start, int(match[3]))
    return is_rest and response.headers["etag"] == etag


def _error_of(response: httpx.Response) -> errors.CkptsvcError:
    try:
        problem = json.loads(response.read())
        detail, code, kind = str(problem["detail"]), str(problem["code"]), str(problem.get("kind"))
    except (ValueError, KeyError, TypeError):
        return _unexpected_response(response)
    error_type = _KINDS.get(kind, _ERRORS.get(response.status_code, errors.CkptsvcError))
    return error_type(detail, code, **_error_fields(problem))


def _error_fields(problem: Json) -> Json:
    return {name: problem.get(name) for name in ("file", "rank", "option")}


def _unexpected_response(response: httpx.Response) -> errors.CkptsvcError:
    return errors.CkptsvcError(
        f"{response.url} answered {response.status_code}, but not as ckptsvc does. Check the URL and any proxy."
    )


def _url(*segments: str) -> str:
    """Dots are encoded too. Otherwise httpx would resolve a name like `..` as a relative path."""
    return "/v1/" + "/".join(quote(segment, safe="").replace(".", "%2E") for segment in segments)


def _job_url(job: str | Json) -> str:
    return _url("jobs", _job_id(job))


def _job_id(job: str | Json) -> str:
    return job if isinstance(job, str) else str(job["id"])


def _as_json(options: Json) -> Json:
    """Python's forms of the options as the server takes them: a single value becomes a list, a dtype its name."""
    if not isinstance(weights := options.get("weights", ""), str):
        options = options | {"weights": ",".join(map(str, weights))}
    if "dtype" in options:
        options = options | {"dtype": dtype_name(options["dtype"])}
    return options | {
        name: ["=".join(entry) if isinstance(entry, tuple) else entry for entry in as_tuple(value)]
        for name, value in options.items()
        if name in OPTIONS and OPTIONS[name].is_list
    }


def _export_query(**options: Any) -> Json:
    """Checked here, because the server ignores a query parameter that it does not know."""
    if unknown := [name for name in options if name not in QUERY_OPTIONS]:
        raise errors.UsageError(
            f"A download has no option {unknown[0]!r}. Choose from: {', '.join(QUERY_OPTIONS)}. A job takes the other "
            "options of convert.",
            option=unknown[0],
        )
    return _as_json(options)
