import json
import os
import pty
import subprocess
from pathlib import Path

from helpers import CLI, cli, lines, write

CREW = """
import os
from crewgraph import Agent, Context, Crew, Task, tool
from crewgraph.testing import ScriptedModel

@tool(approval=True)
def send(draft: str, copies: int = 1) -> str:
    print(draft, file=open("sent", "a"), flush=True)
    return f"{draft} x{copies}"

writer = Agent("writer", ScriptedModel(lambda said: said[-1]["content"].upper()))
crew = Crew("letter", [Task("draft", writer, "about {topic}"), Task("sent", send)])
"""


def test_run_pause_answer_show():
    write("c.py", CREW)
    paused = cli("run", "c.py", "--input", "topic=bees", "--input", "copies=2", "--run-id", "r", "--json", code=3)
    (pending,) = json.loads(paused.stdout)["pending"]
    assert f"crewgraph resume r --answer {pending['id']}=yes" in paused.stderr
    assert "paused" in cli("runs").stdout and pending["id"] in cli("show", "r").stdout
    assert pending["id"] in cli("resume", "r", "--answer", "wrong=yes", code=2).stderr
    assert cli("resume", "r", "--answer", f"{pending['id']}=yes").stdout == "ABOUT BEES x2\n"
    shown = json.loads(cli("show", "r", "--json").stdout)
    assert (shown["output"], shown["costs"]["agent"]["writer"]["calls"]) == ("ABOUT BEES x2", 1)
    assert json.loads(cli("prune", "--older-than", "0", "--json").stdout) == {"removed": ["r"]}


def test_a_terminal_is_asked():
    write("c.py", CREW)
    ours, theirs = pty.openpty()
    os.write(ours, b"yes\n")
    done = subprocess.run([*CLI, "run", "c.py", "bees", "-q"], stdin=theirs, stderr=theirs, stdout=subprocess.PIPE)
    assert done.stdout == b"ABOUT BEES x1\n" and b"call to send" in os.read(ours, 9999)


def test_edit_then_dry_run_then_fork():
    write("c.py", CREW.replace("approval=True", "idempotent=True"))
    cli("run", "c.py", "bees", "--run-id", "r")
    write("c.py", Path("c.py").read_text().replace("about", "all about"))
    plan = json.loads(cli("resume", "r", "--dry-run", "--json").stdout)
    assert [(step["path"], step["action"]) for step in plan] == [("draft", "rerun"), ("sent", "recheck")]
    assert "RunChanged" in cli("resume", "r", code=1).stderr
    assert cli("fork", "r", "--from", "draft").stdout == "ALL ABOUT BEES x1\n"
    assert cli("resume", "r", "--on-change", "keep").stdout == "ABOUT BEES x1\n" and len(lines("sent")) == 2


def test_errors_name_the_cause_without_a_traceback():
    write("c.py", CREW)
    write("bad.py", CREW.replace("{topic}", "{sent}"))
    write("broken.py", "x = 1\nundefined")
    assert "valid" in cli("validate", "c.py").stdout
    for arguments, message in [
        (["validate", "bad.py"], "cycle: draft -> sent -> draft"),
        (["run", "c.py"], "{topic}"),
        (["run", "cc.py"], "Did you mean 'c.py'"),
        (["run", "c.py:crow"], "Did you mean 'crew'"),
        (["run", "broken.py"], "line 2"),
        (["show", "none"], "no run 'none'"),
    ]:
        assert message in cli(*arguments, code=2).stderr


def test_a_batch_keeps_its_order_and_escape_codes_stay_text():
    write("c.py", CREW)
    write("inputs.txt", "one\n\ntwo\n")
    assert json.loads(cli("run", "c.py:writer", "--batch", "inputs.txt").stdout) == ["ONE", "TWO"]
    assert cli("run", "c.py:writer", "\x1b[2j").stdout == "\\x1b[2J\n"
