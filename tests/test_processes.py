"""Real processes, killed and signalled. KILLS=1000 makes the long run."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
from helpers import CLI, cli, lines, wait_for, write

from crewgraph import Runs

CREW = """
import asyncio, json, os
from crewgraph import Agent, Budget, Crew, Loop, Task, tool
from crewgraph.testing import Call, ScriptedModel
from crewgraph import Context, Middleware

def log(what, path):
    with open("log", "a") as file:
        print(json.dumps([what, path]), file=file)

@tool
async def send(ctx: Context, to: str) -> str:
    log("send", ctx.path)
    await asyncio.sleep(0.004)
    return f"sent {to}"

async def work(messages):
    log("model", [messages[0]["content"], len(messages)])
    await asyncio.sleep(0.004)
    return Call("send", to=messages[0]["content"]) if len(messages) == 1 else messages[-1]["content"]

async def lead(messages):
    if len(messages) > 1:
        return " and ".join(message["content"] for message in messages[2:])
    return [Call("delegate", agent="worker", task=messages[0]["content"] + side) for side in "ab"]

async def polish(ctx: Context, mailed, round):
    log("step", ctx.path)
    await asyncio.sleep(0.004)
    return [*mailed, round]

worker = Agent("worker", ScriptedModel(work, name="w"), tools=[send])
crew = Crew("c", [
    Task("names", lambda: list("uvwxyz")),
    Task("mailed", Agent("lead", ScriptedModel(lead), delegates=[worker]), "{item}", each="names"),
    Task("polished", Loop(polish, until=lambda round: round == 4, max_rounds=4)),
], concurrency=2, budget=Budget(usd=1))
"""
EXPECTED = [*(f"sent {name}a and sent {name}b" for name in "uvwxyz"), 4]


def finished(run):
    """What the journal says is done, under the names that the crew logs."""
    for step in run.history.root.walk():
        if step.value is not None and step.info["kind"] == "model" and step.info["name"] == "w":
            yield json.dumps(["model", [step.parent.info["prompt"], 1 + 2 * int(step.key[-1])]])
        elif step.value is not None:
            yield from (json.dumps([what, step.path]) for what in ("send", "step"))


@pytest.mark.timeout(3600)
def test_random_kills_repeat_nothing_finished_and_lose_nothing():
    write("c.py", CREW)
    chance, kills, number = random.Random(7), 0, 0
    while kills < int(os.environ.get("KILLS", 12)):
        run_id, number, answers, done = f"r{number}", number + 1, [], set()
        write("log", "")
        while True:
            seen = len(lines("log"))
            command = ["resume", run_id, *answers] if seen else ["run", "c.py", "--run-id", run_id]
            with subprocess.Popen([*CLI, *command, "--json", "-q"], stdout=subprocess.PIPE, stderr=-3) as process:
                target = seen + chance.randint(1, 20)
                wait_for(lambda: process.poll() is not None or len(lines("log")) >= target)  # noqa: B023
                time.sleep(chance.random() * 0.006)
                process.kill()
                printed = process.stdout.read()
            assert not done & set(lines("log")[seen:])
            run = Runs().get(run_id)
            assert done <= (done := set(finished(run)))
            kills += process.returncode == -9
            if process.returncode == 0:
                break
            assert process.returncode in (3, -9)
            answers = []
            for pending in run.history.waiting():  # as a person would: look whether it was sent, and say so
                sent = json.dumps(["send", pending.path]) in lines("log")
                answer = {"result": f"sent {pending.arguments['to']}"} if sent else True
                answers += ["--answer", f"{pending.id}={json.dumps(answer)}"]
        assert json.loads(printed)["output"] == EXPECTED
        assert list(Counter(line for line in lines("log") if "send" in line).values()) == [1] * 12


SLOW = """
import os, time
from crewgraph import Crew, Task

def first():
    print("first", file=open("log", "a"), flush=True)

def second(first):
    print("second", file=open("log", "a"), flush=True)
    time.sleep(0 if os.path.exists("go") else 60)
    return "end"

crew = Crew("c", [Task("first", first), Task("second", second)])
if __name__ == "__main__":
    crew.run(run_id="r")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", [[*CLI, "run", "c.py", "--run-id", "r"], [sys.executable, "c.py"]])
def test_a_signal_stops_a_run_and_prints_how_to_resume(number, command):
    write("c.py", SLOW)
    usual = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **usual) as process:
        wait_for(lambda: "second" in lines("log"))
        process.send_signal(number)
        assert "crewgraph resume r" in process.communicate(timeout=20)[1]
    assert process.returncode == 130 if "run" in command else process.returncode
    write("go", "")
    assert cli("resume", "r").stdout == "end\n" and lines("log") == ["first", "second", "second"]


def test_cancel_from_another_process():
    write("c.py", SLOW)
    with subprocess.Popen([*CLI, "run", "c.py", "--run-id", "r"], stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: "second" in lines("log"))
        assert "cancelled" in cli("cancel", "r").stdout
        assert process.wait(20) == 130
