"""Opens a SQLite file as a store, creating its tables, and refuses any other file untouched."""

from __future__ import annotations

import os
import sqlite3
import time
from pathlib import Path

from crewgraph.checkpoints.records import FORMAT
from crewgraph.errors import StoreError

APPLICATION_ID = int.from_bytes(b"crew")
PATIENCE = 60
"""Seconds to wait for another process's write."""

_TABLES = (
    """CREATE TABLE runs (
        key INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, node TEXT NOT NULL, status TEXT NOT NULL,
        created REAL NOT NULL, updated REAL NOT NULL, summary BLOB NOT NULL, epoch INTEGER NOT NULL, owner TEXT)""",
    # An entry's key is its run's key times 2**32 plus its place in the run, so one B-tree serves.
    "CREATE TABLE entries (key INTEGER PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE inbox (key INTEGER PRIMARY KEY, run TEXT NOT NULL, message BLOB NOT NULL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


def connect(path: Path) -> sqlite3.Connection:
    _create_privately(path)
    db = sqlite3.connect(path, timeout=PATIENCE, isolation_level=None, check_same_thread=False)
    try:
        empty = _is_empty(db, path)
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA fullfsync = ON")  # without it, a flush on macOS stops at the drive's cache
        if empty:
            _use_wal(db)
            with db:
                db.execute("BEGIN IMMEDIATE")
                if _is_empty(db, path):
                    for statement in _TABLES:
                        db.execute(statement)
    except BaseException:
        db.close()
        raise
    return db


def _create_privately(path: Path) -> None:
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.parent.name == ".crewgraph":
        (path.parent / ".gitignore").write_text("*\n")
    # Closing any descriptor of a file drops the process's locks on it, so never open one that exists.
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return


def _is_empty(db: sqlite3.Connection, path: Path) -> bool:
    with db:
        db.execute("BEGIN")
        application, version, tables = (
            db.execute(query).fetchone()[0]
            for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_schema")
        )
    if (application, version, tables) == (0, 0, 0):
        return True
    if application != APPLICATION_ID:
        raise StoreError(f"{path} is another program's database, and was left as it is. Give the store its own path.")
    if version > FORMAT:
        raise StoreError(
            f"{path} has the newer format {version}, and this crewgraph reads up to {FORMAT}. "
            "The file was left as it is. Upgrade crewgraph."
        )
    return False


def _use_wal(db: sqlite3.Connection) -> None:
    """SQLite does not wait for a lock when it changes journal mode, so processes that start together retry."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
