import asyncio
import os
import resource
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from helpers import CLI, ROOT, cli, lines, wait_for, write

from crewgraph import Crew, Runs, Task, node
from crewgraph.checkpoints import MemoryStore, SQLiteStore
from crewgraph.errors import RunLocked, StoreError
from crewgraph.testing import check_store

one = node(lambda: 1)


async def test_sqlite_and_memory_conform():
    await check_store(lambda: SQLiteStore("runs.db"))
    memory = MemoryStore()
    await check_store(lambda: memory)


async def test_an_unflushed_commit_is_flushed_soon_by_itself():
    store = SQLiteStore("runs.db")
    claim, statements = await store.claim("r", "n"), []
    store._writer._dbs[True].set_trace_callback(statements.append)
    await store.append(claim, b"entry", flush=False)
    size = os.path.getsize("runs.db-wal")
    async with asyncio.timeout(10):
        while "COMMIT" not in statements:
            await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)
    assert os.path.getsize("runs.db-wal") > size
    await store.close()


def test_the_default_folder_is_private_and_ignores_itself():
    one.run()
    assert Path(".crewgraph/.gitignore").read_text() == "*\n"
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in (".crewgraph", ".crewgraph/runs.db")] == [0o700, 0o600]


def sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def scrambled(path):
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[:4096] + b"\xff" * (len(data) - 4096))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: Path(path).write_text("my notes\n" * 500), "not ours"),
        (lambda path: (os.remove(path), sql(path, "CREATE TABLE mine (x)")), "not a crewgraph store"),
        (lambda path: sql(path, "PRAGMA user_version = 2"), "newer format 2"),
        (scrambled, "damaged"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_as_it_was(spoil, message):
    one.run(run_id="r", store="s.db")
    spoil("s.db")
    before = Path("s.db").read_bytes()
    with pytest.raises(StoreError, match=message):
        one.run(run_id="r", store="s.db")
    assert message in cli("runs", "--store", "s.db", code=1).stderr
    assert Path("s.db").read_bytes() == before


def test_a_changed_record_fails_its_checksum():
    node(lambda: "yes").run(run_id="r", store="s.db")
    sql("s.db", "UPDATE entries SET data = CAST(replace(data, 'yes', 'noo') AS BLOB)")
    with pytest.raises(StoreError, match="checksum"):
        Runs("s.db").get("r")


def test_a_read_only_folder(need):
    write("c.py", "from crewgraph import node\nit = node(lambda: 1)")
    cli("run", "c.py", "--store", "locked/s.db")
    before = Path("locked/s.db").read_bytes()
    os.chmod("locked", 0o500)
    # Permissions do not bind root, unless it gives up the capability.
    wrapper = [need("setpriv"), "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    done = subprocess.run([*wrapper, *CLI, "run", "c.py", "--store", "locked/s.db"], capture_output=True, text=True)
    assert done.returncode == 1 and "writable folder" in done.stderr and "Traceback" not in done.stderr
    assert Path("locked/s.db").read_bytes() == before


CHAIN = """
import os, time
from crewgraph import Crew, Task

def step(n):
    def work():
        with open(os.environ.get("LOG", "log"), "a") as log:
            print(n, file=log)
        time.sleep(float(os.environ.get("NAP", 0)))
        return f"{n}" + "x" * int(os.environ.get("SIZE", 0))
    return Task(f"t{n}", work, needs=[f"t{n - 1}"] if n else ())

crew = Crew("c", [step(n) for n in range(30)])
"""


def test_a_full_disk_stops_the_run_and_a_resume_finishes_it():
    write("c.py", CHAIN)
    env = os.environ | {"SIZE": "50000"}

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    assert "free space" in cli("run", "c.py", "--run-id", "r", env=env, preexec_fn=small_disk, code=1).stderr
    begun = len(lines("log"))
    cli("resume", "r", env=env)
    assert 0 < begun < 30 and len(lines("log")) == 31 and lines("log")[begun - 1] == lines("log")[begun]


def test_sixteen_processes_share_a_file_and_two_race_for_one_run():
    write("c.py", CHAIN)
    ids = [*map(str, range(14)), "raced", "raced"]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(
            [*CLI, "run", "c.py", "--run-id", id], env=os.environ | {"LOG": f"log{id}", "NAP": "0.02"}, **options
        )
        for id in ids
    ]
    errors = [process.communicate()[1] for process in processes]
    assert all(process.returncode == 0 or "RunLocked" in said for process, said in zip(processes, errors, strict=True))
    assert all(lines(f"log{id}") == [str(n) for n in range(30)] for id in ids)
    assert [info.status for info in Runs().list()] == ["completed"] * 15


def test_a_frozen_owner_keeps_its_run_and_once_displaced_writes_nothing():
    write("c.py", CHAIN)
    command = [*CLI, "run", "c.py", "--run-id", "r"]
    with subprocess.Popen(command, env=os.environ | {"NAP": "1"}, stderr=subprocess.PIPE, text=True) as owner:
        wait_for(lambda: lines("log"))
        subprocess.run([sys.executable, "-c", "import time; time.sleep(0.2)"])  # past its flush
        owner.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(RunLocked):
                Crew("c", [Task("a", one)]).run(run_id="r")
            shutil.rmtree(".crewgraph/runs.db-owners")
            cli("resume", "r")
            taken = Runs().get("r").history.root.child("t0").ended
        finally:
            owner.send_signal(signal.SIGCONT)
        assert "taken over" in owner.communicate()[1]
    assert Runs().get("r").history.root.child("t0").ended == taken and len(lines("log")) == 31


def test_a_store_of_format_1_opens_and_resumes():
    shutil.copytree(ROOT / "tests/format_1", ".", dirs_exist_ok=True)
    from crewgraph.specs import load

    crew, runs = load("format_1_crew.py"), Runs("runs.db")
    assert {info.run_id: info.status for info in runs.list()} == {
        "finished": "completed",
        "paused": "paused",
        "crashed": "crashed",
    }
    expected = {"sent": "sent: a draft", "odd": [2**70, "\ud800"]}
    assert runs.get("finished").history.output() == crew.resume("finished", store="runs.db").output == expected
    for run_id, kind, answer in (
        ("paused", "approval", True),
        ("crashed", "unknown_outcome", {"result": "sent: a draft"}),
    ):
        (pending,) = crew.resume(run_id, store="runs.db").pending
        result = crew.resume(run_id, store="runs.db", answers={pending.id: answer})
        assert (pending.kind, result.output, result.usage.calls) == (kind, expected, 2)
    assert lines("outbox") == ["a draft"]
