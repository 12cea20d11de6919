"""Job records in SQLite.

Only one process at a time owns a data folder. So an item that is marked as running at startup was interrupted.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple, get_args

from ..errors import CkptsvcError
from ..options import ExportOptions
from ..reshard_options import job_options
from ..wording import option
from .model import UNFINISHED, Item, Job, Result, State, state_of

SCHEMA_VERSION = 1
# Paths are blobs, because a file name need not be Unicode. `recipe` is the job's ExportOptions, as JSON.
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, state TEXT NOT NULL, recipe TEXT NOT NULL,
    folder BLOB NOT NULL, created_at REAL NOT NULL, finished_at REAL, cancelling INTEGER NOT NULL DEFAULT 0,
    idempotency_key TEXT UNIQUE, request_digest TEXT
);
CREATE TABLE items (
    job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE, key TEXT NOT NULL, name TEXT NOT NULL,
    source BLOB NOT NULL, output BLOB NOT NULL, overwrite INTEGER NOT NULL, state TEXT NOT NULL DEFAULT 'queued',
    attempts INTEGER NOT NULL DEFAULT 0, result TEXT NOT NULL DEFAULT '{{}}', UNIQUE (job, key)
);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
# Indexes are not part of the schema's version. Any that are missing are created at startup.
_INDEXES = """
CREATE INDEX IF NOT EXISTS items_by_state ON items (state);
CREATE INDEX IF NOT EXISTS items_by_job_and_state ON items (job, state);
CREATE INDEX IF NOT EXISTS items_by_output ON items (output);
CREATE INDEX IF NOT EXISTS jobs_by_state ON jobs (state);
"""
_CLAIMS = "SELECT items.*, recipe FROM items JOIN jobs ON job = id WHERE items.state = ? ORDER BY items.rowid"


def default_folder(command: str, paths: Sequence[str]) -> str:
    """A data folder under the user's state folder. The same `paths` always give the same folder."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    digest = hashlib.sha256(ascii(sorted(paths)).encode()).hexdigest()
    return os.path.join(state, "ckptsvc", f"{command}-{digest[:10]}")


class Idempotency(NamedTuple):
    key: str
    digest: str  # of the request


class Claim(NamedTuple):
    """An item that has been taken from the queue to run."""

    job_id: str
    options: ExportOptions
    item: Item


class Database:
    """Threads may share it. Reads have a connection of their own, so they never wait for a write's fsync."""

    def __init__(self, folder: str) -> None:
        self.folder = os.path.abspath(folder)
        self._write_lock, self._read_lock = threading.Lock(), threading.Lock()
        with contextlib.ExitStack() as resources, self._as_ckptsvc_error():
            os.makedirs(self.folder, exist_ok=True)
            self._lock_folder(resources.enter_context(open(os.path.join(self.folder, "lock"), "w")).fileno())
            # Workers inherit this descriptor, so the file stays locked until the last of them exits.
            self.workers_lock = resources.enter_context(open(os.path.join(self.folder, "workers.lock"), "w")).fileno()
            self._writer = resources.enter_context(contextlib.closing(self._connect()))
            self._prepare()
            self._reader = resources.enter_context(contextlib.closing(self._connect()))
            self._resources = resources.pop_all()

    def close(self) -> None:
        with self._write_lock, self._read_lock:
            self._resources.close()

    def add(
        self, id: str, options: ExportOptions, folder: str, items: Sequence[Item], idempotency: Idempotency | None
    ) -> None:
        with self._writing() as sql:
            sql.execute(
                "INSERT INTO jobs (id, state, recipe, folder, created_at, idempotency_key, request_digest) "
                "VALUES (?, 'queued', ?, ?, ?, ?, ?)",
                (id, json.dumps(asdict(options)), os.fsencode(folder), time.time(), *(idempotency or (None, None))),
            )
            sql.executemany(
                "INSERT INTO items (job, key, name, source, output, overwrite) VALUES (?, ?, ?, ?, ?, ?)",
                [(id, i.key, i.name, os.fsencode(i.source), os.fsencode(i.output), i.overwrite) for i in items],
            )

    def claim(self) -> Claim | None:
        """Mark the oldest queued item as running, and return it."""
        with self._writing() as sql:
            if (row := sql.execute(f"{_CLAIMS} LIMIT 1", ("queued",)).fetchone()) is None:
                return None
            sql.execute(
                "UPDATE items SET state = 'running', attempts = attempts + 1 WHERE job = ? AND key = ?",
                (row["job"], row["key"]),
            )
            _update_job_state(sql, row["job"])
            return _claim(row)

    def running(self) -> list[Claim]:
        with self._reading() as sql:
            return [_claim(row) for row in sql.execute(_CLAIMS, ("running",))]

    def has_former_workers(self) -> bool:
        """Whether a worker that an earlier owner of the folder started is still running."""
        return not _try_lock(self.workers_lock)

    def end(self, claim: Claim, state: State, result: Result) -> None:
        """Pass 'queued' for an attempt that was stopped. The item then runs again, unless its job is cancelled."""
        with self._writing() as sql:
            sql.execute(
                "UPDATE items SET state = ?, result = ? WHERE job = ? AND key = ?",
                (state, json.dumps(asdict(result)), claim.job_id, claim.item.key),
            )
            _update_job_state(sql, claim.job_id)

    def cancel(self, id: str) -> None:
        with self._writing() as sql:
            if sql.execute("UPDATE jobs SET cancelling = 1 WHERE id = ? AND finished_at IS NULL", (id,)).rowcount:
                _update_job_state(sql, id)

    def is_cancelling(self, id: str) -> bool:
        with self._reading() as sql:
            return sql.execute("SELECT 1 FROM jobs WHERE id = ? AND cancelling", (id,)).fetchone() is not None

    def remove(self, id: str) -> None:
        with self._writing() as sql:
            sql.execute("DELETE FROM jobs WHERE id = ?", (id,))

    def job(self, id: str) -> Job | None:
        return self._job("id = ?", id)

    def job_before(self, number: int) -> Job | None:
        return self._job("number < ? ORDER BY number DESC", number)

    def item(self, id: str, key: str) -> Item | None:
        with self._reading() as sql:
            row = sql.execute("SELECT * FROM items WHERE job = ? AND key = ?", (id, key)).fetchone()
        return None if row is None else _item(row)

    def with_key(self, key: str) -> tuple[str, str] | None:
        """The id and the request digest of the job that was submitted with this idempotency key."""
        with self._reading() as sql:
            row = sql.execute("SELECT id, request_digest FROM jobs WHERE idempotency_key = ?", (key,)).fetchone()
        return None if row is None else (row[0], row[1])

    def unfinished(self) -> list[str]:
        with self._reading() as sql:
            return [row[0] for row in sql.execute("SELECT id FROM jobs WHERE state IN (?, ?)", UNFINISHED)]

    def count_items(self, state: State) -> int:
        with self._reading() as sql:
            return int(sql.execute("SELECT count(*) FROM items WHERE state = ?", (state,)).fetchone()[0])

    def history(self, output: str) -> list[Item]:
        """The items that were started for this output, the newest first."""
        with self._reading() as sql:
            query = "SELECT * FROM items WHERE output = ? AND attempts > 0 ORDER BY rowid DESC"
            return [_item(row) for row in sql.execute(query, (os.fsencode(output),))]

    def _job(self, condition: str, value: object) -> Job | None:
        with self._reading() as sql:
            if (row := sql.execute(f"SELECT * FROM jobs WHERE {condition} LIMIT 1", (value,)).fetchone()) is None:
                return None
            items = sql.execute("SELECT * FROM items WHERE job = ? ORDER BY rowid", (row["id"],)).fetchall()
        options, folder = job_options(json.loads(row["recipe"])), os.fsdecode(row["folder"])
        times = row["created_at"], row["finished_at"]
        return Job(row["id"], row["number"], row["state"], options, folder, *times, list(map(_item, items)))

    def _lock_folder(self, descriptor: int) -> None:
        for _ in range(10):  # an owner that was killed just now may take a moment to exit
            if _try_lock(descriptor):
                return
            time.sleep(0.05)
        raise CkptsvcError(
            f"Another ckptsvc keeps its jobs in {self.folder}. Stop it, or choose another {option('data_dir')}.",
            "data_dir_busy",
        )

    def _connect(self) -> sqlite3.Connection:
        path = os.path.join(self.folder, "jobs.sqlite")
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        connection.row_factory = sqlite3.Row
        return connection

    def _prepare(self) -> None:
        version = self._writer.execute("PRAGMA user_version").fetchone()[0]
        if version > SCHEMA_VERSION:
            raise CkptsvcError(
                f"The job records in {self.folder} have version {version}, and this release reads up to "
                f"{SCHEMA_VERSION}. Upgrade ckptsvc, or choose another {option('data_dir')}.",
                "format_too_new",
            )
        self._writer.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;")
        if version == 0:
            self._writer.executescript(_SCHEMA)
        self._writer.executescript(_INDEXES)

    def _writing(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return self._transaction(self._writer, self._write_lock)

    def _reading(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return self._transaction(self._reader, self._read_lock)

    @contextlib.contextmanager
    def _transaction(self, connection: sqlite3.Connection, lock: threading.Lock) -> Iterator[sqlite3.Connection]:
        with lock, self._as_ckptsvc_error(), connection:
            connection.execute("BEGIN")
            yield connection

    @contextlib.contextmanager
    def _as_ckptsvc_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.DatabaseError) as error:
            raise CkptsvcError(
                f"Cannot keep job records in {self.folder}: {getattr(error, 'strerror', None) or error}. Give "
                f"{option('data_dir')} a writable folder on a local disk with free space.",
                "data_dir_unusable",
            ) from None


def _update_job_state(sql: sqlite3.Connection, id: str) -> None:
    """Set a job's state from those of its items."""
    if sql.execute("SELECT cancelling FROM jobs WHERE id = ?", (id,)).fetchone()[0]:
        sql.execute("UPDATE items SET state = 'cancelled' WHERE job = ? AND state = 'queued'", (id,))
    any_item = "SELECT 1 FROM items WHERE job = ? AND state = ? LIMIT 1"  # indexed, so the job's size does not matter
    state = state_of([state for state in get_args(State) if sql.execute(any_item, (id, state)).fetchone()])
    finished_at = None if state in UNFINISHED else time.time()
    sql.execute("UPDATE jobs SET state = ?, finished_at = ? WHERE id = ?", (state, finished_at, id))


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _claim(row: sqlite3.Row) -> Claim:
    return Claim(row["job"], job_options(json.loads(row["recipe"])), _item(row))


def _item(row: sqlite3.Row) -> Item:
    result = Result(**json.loads(row["result"]))
    size = sum(result.files.values())
    source, output = os.fsdecode(row["source"]), os.fsdecode(row["output"])
    return Item(
        row["key"],
        row["name"],
        source,
        output,
        bool(row["overwrite"]),
        row["state"],
        row["attempts"],
        size,
        size,
        result,
    )
