"""Every command and flag. A command's module is imported only when it is run."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence

TARGET = "FILE[:NAME]"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="crewgraph", description="Run durable crews of agents.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=_Command)

    def command(name: str, handler: str, about: str, *positional: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=about, description=about)
        sub.set_defaults(handler=handler)
        for argument in positional:
            sub.add_argument(argument, metavar=TARGET if argument == "target" else argument.upper())
        sub.add_argument(
            "--store", help="a SQLite path or postgresql:// URL (default: $CREWGRAPH_STORE, else .crewgraph/runs.db)"
        )
        sub.add_argument("--json", action="store_true", help="print JSON")
        sub.add_argument("--traceback", action="store_true", help="show where an error came from")
        return sub

    run = command("run", "running.run", "Run a crew, an agent or any other node.", "target")
    _inputs(run)
    run.add_argument("--run-id", help="name the run; the same command then resumes it")
    run.add_argument("--session", help="the conversation that this run continues")
    run.add_argument("--batch", metavar="FILE", help="run once for each line of a text or .jsonl file")
    run.add_argument("--estimate", action="store_true", help="print the likely cost, and run nothing")
    run.add_argument("--items", type=int, default=10, metavar="N", help="for --estimate: the length of a task's list")
    run.add_argument(
        "--answer-tokens", type=int, default=500, metavar="N", help="for --estimate: of each answer or result"
    )
    _running(run)

    resume = command("resume", "running.resume", "Go on with a run that paused, failed or was stopped.", "run_id")
    resume.add_argument("--answer", action="append", default=[], metavar="ID=VALUE", help="answer a pause")
    resume.add_argument("--retry-failed", action="store_true", help="try again what on_error collected or skipped")
    resume.add_argument("--dry-run", action="store_true", help="show what would be kept and what would run")
    _running(resume, again=True)

    fork = command("fork", "running.fork", "Start a new run from an old one's finished work.", "run_id")
    fork.add_argument("--from", dest="task", required=True, help="the task to do again, with all that follows it")
    fork.add_argument("--run-id", dest="new_id", help="name the new run")
    _running(fork, again=True)

    runs = command("runs", "records.runs", "List runs, newest first.")
    runs.add_argument(
        "--status", choices=["queued", "running", "crashed", "paused", "failed", "cancelled", "completed"]
    )
    runs.add_argument("--limit", type=int, default=20)
    command("show", "records.show_run", "Show a run's tasks, costs, pauses and output.", "run_id")
    command("cancel", "records.cancel", "Stop a run. It can still be resumed.", "run_id")
    prune = command("prune", "records.prune", "Delete old completed runs and expired sessions.")
    prune.add_argument("--older-than", default="30d", metavar="AGE", help="such as 90m, 12h or 7d (default: 30d)")

    _inputs(command("validate", "running.validate", "Check a definition, without running it.", "target"))
    graph = command("graph", "drawing.graph", "Draw a crew, or a run with its statuses and critical path.")
    graph.add_argument("target", nargs="?", metavar=f"{TARGET}|RUN_ID")
    graph.add_argument("--run", metavar="RUN_ID", help="draw this run")
    graph.add_argument("--format", choices=["dot", "svg", "png", "mermaid", "text"], help="default: by OUT's ending")
    for sub in (graph, command("report", "drawing.report", "Write a run as one HTML file.", "run_id")):
        sub.add_argument("-o", "--out", help="the file to write (default: standard output)")

    new = command("new", "setup.new", "Start a project from a template.", "folder")
    new.add_argument("--template", default="pipeline", help="pipeline, orchestrator, batch, reflection or yaml")
    command("roles", "setup.roles", "List or search the ready-made roles.").add_argument("query", nargs="?", default="")
    command("schema", "setup.schema", "Print the JSON Schema of a YAML crew.")
    doctor = command("doctor", "setup.doctor", "Check keys, models, the store and extras.")
    doctor.add_argument("target", nargs="?", metavar=TARGET)
    doctor.add_argument("--model", help="default: $CREWGRAPH_MODEL")
    doctor.add_argument("--ping", action="store_true", help="make one small call to each model")

    chat = command("chat", "chatting.chat", "Talk to an agent, or to any other node.")
    chat.add_argument("target", nargs="?", metavar=TARGET)
    code = command("code", "chatting.code", "Work on the project in this folder with a coding agent.")
    code.add_argument("prompt", nargs="?", metavar="PROMPT", help="the first message")
    code.add_argument("--test", metavar="COMMAND", help="what must pass after an edit")
    code.add_argument("--sandbox", action="store_true", help="run commands under bubblewrap")
    code.add_argument("--accept-edits", action="store_true", help="edit files without asking")
    for sub in (chat, code):
        sub.add_argument("--model", help="default: $CREWGRAPH_MODEL")
        sub.add_argument("--base-url", help="of an OpenAI-compatible server that has the model")
        sub.add_argument("--budget-usd", type=float, metavar="N", help="a cap on the whole conversation")
        sub.add_argument("--continue", dest="again", action="store_true", help="go on with this folder's last one")
        sub.add_argument("--plan", action="store_true", help="allow only reading")
        about = "a name from the catalog, a URL, a command line or a JSON file of mcpServers"
        sub.add_argument("--mcp", action="append", default=[], metavar="SERVER", help=about)
        for verdict in ("allow", "deny"):
            sub.add_argument(f"--{verdict}", action="append", default=[], metavar="RULE", help="such as 'Bash(ls*)'")
    mcp = command("mcp", "serving.mcp", "Serve nodes as the tools of an MCP server, on standard input and output.")
    mcp.add_argument("targets", nargs="+", metavar=TARGET)
    mcp.add_argument("--port", type=_port, help="use streamable HTTP on this loopback port instead")

    serve = command("serve", "serving.serve", "Serve nodes over HTTP, with a web page, schedules and webhooks.")
    serve.add_argument("--host", default="127.0.0.1", help="any but loopback needs a key")
    serve.add_argument("--port", type=_port, default=8000)
    serve.add_argument("--api-key", help="require this bearer key (default: $CREWGRAPH_API_KEY)")
    serve.add_argument("--allow-host", action="append", default=[], metavar="NAME", help="a proxy's Host header")
    serve.add_argument("--max-queued", type=int, default=10_000, metavar="N", help="runs that may wait for a place")
    worker = command("worker", "serving.worker", "Take runs from Temporal, and keep them in Postgres.")
    for sub, temporal in ((serve, None), (worker, "127.0.0.1:7233")):
        sub.add_argument("targets", nargs="+", metavar=TARGET)
        sub.add_argument("--temporal", default=temporal, metavar="HOST:PORT", help="the cluster's Temporal server")
        sub.add_argument("--max-running", type=int, default=1000, metavar="N", help="runs at work at once")
        sub.add_argument("--on-change", choices=["rerun", "keep"], help="for unfinished runs whose crew was edited")
        sub.add_argument("--notify", action="append", default=[], metavar="URL", help="an Apprise URL")
        sub.add_argument("--model", help="for agents that name none (default: $CREWGRAPH_MODEL)")
        sub.add_argument("--budget-usd", type=float, metavar="N", help="a cap on each run")
    _evals(command)
    return parser.parse_args(argv)


def _evals(command: Callable[..., argparse.ArgumentParser]) -> None:
    sub = command("eval", "scoring.evaluate", "Run a node on cases, and check its outputs.", "target")
    sub.add_argument("cases", metavar="CASES", help="a CSV, JSON Lines, JSON or YAML file, or starter:NAME")
    sub.add_argument("--run-id", help="name the run; the same command then resumes it")
    sub.add_argument("--tag", action="append", default=[], help="run only cases with this tag")
    sub.add_argument("--check", action="append", default=[], metavar="NAME[=VALUE]", help="a check for every case")
    sub.add_argument("--repeats", type=int, default=1, metavar="N")
    sub.add_argument("--concurrency", type=int, default=16, metavar="N")
    sub.add_argument("--judge-model", metavar="MODEL", help="default: --model")
    sub.add_argument("--against", metavar=TARGET, help="run this too, and compare")
    sub.add_argument("--baseline", metavar="FILE", help="compare with a report saved by -o FILE.json")
    sub.add_argument("--snapshot", metavar="FILE", help="outputs must equal this file's; new ones are added to it")
    sub.add_argument("--update-snapshot", action="store_true", help="accept the present outputs")
    sub.add_argument("-o", "--out", action="append", default=[], help="write a .md, .xml, .html or .json report")
    sub.add_argument("--estimate", action="store_true", help="print the likely cost, and run nothing")
    sub.add_argument("--history", action="store_true", help="list this node's earlier scores, and run nothing")
    _running(sub)
    sub = command("cases", "scoring.cases", "Print eval cases as JSON Lines, from a stored run or drafted by a model.")
    source = sub.add_mutually_exclusive_group(required=True)
    source.add_argument("--from-run", metavar="RUN_ID")
    source.add_argument("--draft", metavar="DESCRIPTION", help="what the crew is for")
    sub.add_argument("--as-test", action="store_true", help="print a pytest file that replays the run's model replies")
    sub.add_argument("--count", type=int, default=10)
    sub.add_argument("--model", help="default: $CREWGRAPH_MODEL")


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 65536):
        raise argparse.ArgumentTypeError("a port is a number up to 65535")
    return int(text)


def _inputs(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("prompt", nargs="?", metavar="PROMPT", help="an agent's prompt, or the only input")
    about = "an input, as text or as a JSON list or object; repeat a key to make a list"
    sub.add_argument("--input", action="append", default=[], metavar="KEY=VALUE", help=about)
    about = "an input from a file: its text, or an image or PDF to attach"
    sub.add_argument("--input-file", action="append", default=[], metavar="KEY=PATH", help=about)


def _running(sub: argparse.ArgumentParser, *, again: bool = False) -> None:
    sub.add_argument("--model", help="for agents that name none (default: $CREWGRAPH_MODEL)")
    sub.add_argument("--budget-usd", type=float, metavar="N", help="a cap on the whole run")
    sub.add_argument("--on-change", choices=["rerun", "keep"], help="what to do with finished work that was edited")
    sub.add_argument("--quiet", "-q", action="store_true", help="show no progress")
    if again:
        sub.add_argument("--file", metavar=TARGET, help="the run's definition, if it has moved")


class _Command(argparse.ArgumentParser):
    """Lets a prompt come after the flags as well as before them."""

    _mixing = False

    def parse_known_args(self, args=None, namespace=None):  # type: ignore[no-untyped-def]
        if self._mixing or "--" in args:
            return super().parse_known_args(args, namespace)
        self._mixing = True
        return self.parse_known_intermixed_args(args, namespace)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(f"crewgraph {version('crewgraph')}")
        parser.exit()
