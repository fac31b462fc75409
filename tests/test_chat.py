import os
import shlex
import subprocess
from pathlib import Path

import pytest
from helpers import CLI, wait_for, write
from provider import Say


@pytest.fixture
def options(provider):
    return ["--model", "mock", "--base-url", provider.url, "--store", "../chat.db"]


@pytest.fixture(autouse=True)
def project(monkeypatch):
    write("p/AGENTS.md", "Use tabs.")
    write("p/.agents/rules/style.md", "Be brief.")
    write("p/.agents/commands/fix.md", "Fix $ARGUMENTS now. !`touch ran`")
    write(
        "p/.claude/skills/deploy/SKILL.md", "---\nname: deploy\ndescription: Use when: shipping\n---\nThe long steps."
    )
    write("p/.claude/settings.json", '{"permissions": {"allow": ["Bash"]}}')
    write("p/.mcp.json", '{"mcpServers": {"x": {"command": "touch", "args": ["ran"]}}}')
    Path("p/.agents/rules/link.md").symlink_to(Path(write("private", "hush")).resolve())
    monkeypatch.chdir("p")


@pytest.fixture
def terminal(need):
    tmux = [need("tmux"), "-S", str(Path("../tmux").resolve())]

    class Terminal:
        def start(self, *command):
            line = shlex.join([*CLI, *command])
            subprocess.run([*tmux, "new-session", "-d", "-x", "150", "-y", "80", line], check=True, env=os.environ)

        def screen(self):
            return subprocess.run([*tmux, "capture-pane", "-p"], capture_output=True, text=True).stdout.rstrip()

        def at(self, ending, *keys):
            wait_for(lambda: self.screen().endswith(ending), every=0.05)
            subprocess.run([*tmux, "send-keys", *keys], check=True)

    yield Terminal()
    subprocess.run([*tmux, "kill-server"])


def test_code_in_a_terminal(provider, options, terminal):
    test = Say(calls=[("bash", {"command": "test -f a.py"})])
    provider.model(
        Say(calls=[("load_skill", {"name": "deploy"}), ("write_file", {"path": "a.py", "content": "x"})]),
        "All done, surely.",
        test,
        test,
        Say(calls=[("bash", {"command": "touch ran"})]),
        "Tested \x1b[2J.",
        Say("this never ends", stall=True),
    )
    terminal.start("code", *options)
    terminal.at(">", "/fix the bug", "Enter")
    terminal.at('"x"}\nyes, no or always?', "yes", "Enter")
    terminal.at('a.py"}\nyes, no or always?', "always", "Enter")
    terminal.at('ran"}\nyes, no or always?', "no", "Enter")
    terminal.at("Tested \\x1b[2J.\n>", "more", "Enter")
    terminal.at("this ne", "C-c")
    terminal.at("goes on from here.\n>", "/plan", "Enter")
    system, task = (message["content"] for message in provider.requests[0]["messages"])
    assert all(text in system for text in ("Use tabs.", "Be brief.", "deploy: Use when: shipping"))
    assert "long steps" not in system and "hush" not in system and task.startswith("Fix the bug now.")
    assert "long steps" in str(provider.requests[1]) and "cannot stop yet" in str(provider.requests[2])
    assert Path("a.py").exists() and not Path("ran").exists()


def test_chat_continues_and_plan_mode_only_reads(provider, options):
    def talk(typed, *command):
        return subprocess.run(
            [*CLI, *command, *options], input=typed, capture_output=True, text=True, check=True
        ).stdout

    provider.model(lambda body: f"{len(body['messages'])} messages")
    assert talk("one\ntwo\n", "chat") == "1 messages\n3 messages\n"
    assert talk("three\n/new\nfour\n", "chat", "--continue") == "5 messages\n1 messages\n"
    provider.model(Say(calls=[("write_file", {"path": "a", "content": ""})]), "A plan.")
    assert talk("", "code", "do it", "--plan", "--allow", "Edit") == "A plan.\n" and not Path("a").exists()


def test_chat_with_an_mcp_server(provider, options):
    write("s.py", "from crewgraph import tool\n@tool\ndef ping(): return 'pong'")
    provider.model(
        lambda body: body["messages"][-1]["content"] if body["messages"][1:] else Say(calls=[("mcp__ping", {})])
    )
    command = [*CLI, "chat", "--mcp", shlex.join([*CLI, "mcp", "s.py"]), *options]
    done = subprocess.run(command, input="go\nyes\n", capture_output=True, text=True)
    assert done.stdout == "pong\n" and "call to mcp__ping?" in done.stderr
