import asyncio
import io
import os
import pty
import subprocess
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import CLI, cli, echo, wait_for, write
from rich.console import Console

from crewgraph import Agent, Budget, Crew, Price, Runs, Task
from crewgraph.errors import RunFailed
from crewgraph.testing import Call, ScriptedModel
from crewgraph.viz import draw, report, terminal
from crewgraph.viz.progress import Board

NASTY = '<img src=x onerror="document.title=1"> \\N & \x1b[2J'


def sample(last=lambda slow, inner: "end"):
    helper = Agent("helper", ScriptedModel([NASTY], name="small", price=Price(1, 2)))
    lead = Agent("lead", ScriptedModel([Call("delegate", agent="helper", task="look"), "seen"]), delegates=[helper])
    inner = Crew("inner", [Task('odd "<b>" \\N', lambda: 1), Task("two", lambda: 2)])
    slow = Task("slow", lambda first: time.sleep(0.3))
    return Crew("sample", [Task("first", lead, "go"), slow, Task("inner", inner, needs=["first"]), Task("last", last)])


def test_every_format_shows_clusters_statuses_and_the_critical_path(need):
    need("dot")
    crew = sample()
    assert b"subgraph cluster_" in draw(crew, "dot") and draw(crew, "png").startswith(b"\x89PNG")
    texts = [part.text for part in ElementTree.fromstring(draw(crew, "svg")).iter("{http://www.w3.org/2000/svg}text")]
    assert 'odd "<b>" \\N' in texts and b"<b>" not in draw(crew, "mermaid")
    crew.run(run_id="r")
    marked = [line.split()[0] for line in cli("graph", "r").stdout.splitlines() if "critical" in line]
    assert marked == ["first", "slow", "last"]
    cli("graph", "--run", "r", "-o", "out/run.mmd")
    assert Path("out/run.mmd").read_text().count("==>") == 2
    assert "apt install graphviz" in cli("graph", "r", "-o", "x.svg", env={"PATH": ""}, code=2).stderr


def test_crews_and_results_draw_themselves_in_jupyter():
    for subject in (sample(), sample().run()):
        html = subject._repr_html_()
        assert "<svg" in html and ">slow<" in html and '"<b>' not in html


@pytest.mark.parametrize("status", ["completed", "failed", "running"])
def test_the_report_in_a_browser(status, page):
    release = threading.Event()

    def last(slow, inner):
        return release.wait(30) if status == "running" else 1 / (status == "completed")

    def run():
        with pytest.raises(RunFailed) if status == "failed" else open(os.devnull):
            sample(last).run(run_id="r")

    thread = threading.Thread(target=run)
    thread.start()
    wait_for(lambda: Runs().list() and Runs().get("r").history.root.child("last").status)
    thread.join(0 if status == "running" else 30)
    cli("report", "r", "-o", "r.html")
    release.set()
    thread.join()
    requests, colours = [], set()
    page.on("request", lambda request: requests.append(request.url))
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        page.goto(Path("r.html").resolve().as_uri())
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert page.inner_text("h1") == f"sample {status}" and len(colours) == 2 and len(set(requests)) == 1
    assert page.locator(f"svg g.{status}", has_text="last").count() == 1 and not page.locator("img").count()
    assert "<img src=x" in page.text_content("body") and "$0.0000" in page.inner_text("table >> nth=0")


def test_a_report_of_a_wide_crew_keeps_every_transcript():
    agent = Agent("a", ScriptedModel(echo))
    Crew("c", [Task(f"t{n}", agent, f"prompt {n}.") for n in range(600)]).run(run_id="r")
    html = report(Runs().get("r"))
    assert "586 more" in html and all(f"prompt {n}." in html for n in range(600))


def test_the_live_tree_stays_readable_at_2000_items():
    async def reply(messages):
        await asyncio.sleep(0.001)
        return NASTY

    task = Task("all", Agent("a", ScriptedModel(reply, price=Price(1, 1))), each="items")
    board, screens = Board(), []
    for at, event in enumerate(Crew("c", [task], budget=Budget(usd=5)).stream({"items": list(range(2000))})):
        board.take(event)
        if at % 1000 == 999:
            console = Console(file=io.StringIO(), width=100)
            console.print(terminal.draw(board, 100, 24))
            screens.append(console.file.getvalue())
    assert all(len(screen.splitlines()) <= 24 and "\x1b" not in screen for screen in screens)
    assert "/2,000" in screens[5] and "of $5.00" in screens[5] and any("<img" in screen for screen in screens)


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_colour_on_a_terminal_only(no_colour):
    write("c.py", "from crewgraph import *\ncrew = Crew('c', [Task('a', lambda: 1)])")
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": no_colour}
    subprocess.run([*CLI, "run", "c.py"], stderr=theirs, stdout=subprocess.DEVNULL, env=env, check=True)
    shown = os.read(ours, 99999).decode()
    assert "✓" in shown and ("\x1b[32m" in shown) != bool(no_colour)
    assert "\x1b" not in cli("run", "c.py").stderr
