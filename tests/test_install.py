import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import ROOT, write
from servers import free_port, running

from crewgraph import Agent, Context, Crew, Loop, Model, Task


@dataclass
class Answer:
    yes: bool


@pytest.mark.timeout(900)
def test_a_wheel_built_from_a_git_url_works_outside_the_checkout(need):
    def run(*command, code=0):
        done = subprocess.run([*map(str, command)], capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done

    shutil.copytree(ROOT / "crewgraph", "repo/crewgraph")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, "repo")
    git = [need("git"), "-C", "repo", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init"), run(*git, "add", "."), run(*git, "commit", "-m", "test")
    run(need("uv"), "venv", "env")
    run("uv", "pip", "install", "-p", "env", f"git+{Path('repo').resolve().as_uri()}")
    shutil.rmtree("repo")
    write("c.py", "from crewgraph import node\nit = node(lambda: 7)")
    crewgraph = "env/bin/crewgraph"
    assert json.loads(run(crewgraph, "run", "c.py", "--run-id", "r", "--json").stdout)["output"] == 7
    assert "<svg" in run(crewgraph, "report", "r").stdout and list(Path("env").rglob("crewgraph/py.typed"))
    run(crewgraph, "new", "p", "--template", "yaml"), run(crewgraph, "validate", "p/crew.yaml")
    run(crewgraph, "eval", "c.py", write("cases.jsonl", '{"input": {}, "expected": 7}'))
    assert "crewgraph[server]" in run(crewgraph, "serve", "c.py", code=2).stderr


@pytest.mark.timeout(600)
@pytest.mark.xdist_group("heavy")
def test_a_loop_with_a_sign_off_on_a_real_llama_server(need, weights):
    async def signed(ctx: Context, output):
        return await ctx.ask(f"Accept {output}?", output=bool)

    port = free_port()
    command = [need("llama-server"), "-m", weights, "--host", "127.0.0.1", "--port", port, "--jinja", "--offline"]
    with running([*command, "-c", 2048], port, stderr=subprocess.DEVNULL):
        model = Model("smol", base_url=f"http://127.0.0.1:{port}/v1", retries=20, params={"temperature": 0})
        loop = Loop(Agent("a", model, output=Answer), until=signed, max_rounds=2)
        crew = Crew("c", [Task("answer", loop, "Is the sky blue?")])
        result = crew.run(run_id="r")
        for answer in (False, True):
            result = crew.resume("r", answers={result.pending[0].id: answer})
    assert isinstance(result.output, Answer) and result.usage.calls == 2 and not result.usage.estimated
