"""Runs the docs' examples, and holds the public names still. Run this file to write the reference afresh."""

import importlib
import inspect
import re
import shlex
import subprocess

import pytest
from helpers import CLI, ROOT

from crewgraph import Price
from crewgraph.cli.arguments import parse
from crewgraph.specs import load
from crewgraph.testing import ScriptedModel

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = {
    "": "Agent Attachment Budget Context Crew Delegation Event Failure Loop Middleware Model Node Price Result Runs "
    "Session Supervisor Task Verdict batch estimate node tool",
    ".checkpoints": "Claim MemoryStore RunInfo SQLiteStore Store StoreLike open_store",
    ".evals": "Case Comparison Report Trial evaluate load_cases",
    ".knowledge": "Changes Embedder Hit Knowledge Memory SemanticCache",
    ".middleware": "Cache Compaction NodeCall Reasoning Reply Request Router StopCheck TextToolCalls "
    "ToolCall ToolSearch",
    ".policy": "AuditLog Guard Lockdown Permissions checks",
    ".policy.checks": "Check injection judge matches max_length personal_data secrets topics",
    ".service": "Schedule Service Webhook mcp_server",
    ".specs": "from_dict load role roles",
    ".testing": "Call ScriptedModel check_crashes check_store using_models",
    ".toolkit": "MCP ask_user files git shell sql todo tools_in web",
    ".types": "Next Outlook Pending Source StoredRun Tool Usage",
    ".viz": "draw report watch",
    ".errors": "Blocked ContextOverflow CrewgraphError InvalidAnswer InvalidGraph InvalidValue MissingExtra ModelError "
    "ModelUnavailable OutcomeUnknown RunChanged RunFailed RunLocked RunNotFound RunUnfinished SessionBusy "
    "StepFailed StoreError ToolError UsageError",
}
METHODS = {
    "Node": "run resume arun aresume stream astream preview validate",
    "Context": "call ask emit before_recording",
    "Runs": "list get cancel answer fork prune",
    "Knowledge": "add aadd search asearch tool",
    "Memory": "facts erase",
    "Report": "assert_passed compare match_snapshot save load",
    "Service": "app router work",
    "MCP": "from_file kept_open",
}
MARK = "<!-- What follows is written by tests/test_docs.py. -->\n"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def stand_in(messages):
    schema = messages[0]["content"]
    return {"problem": "lost", "our_fault": True, "ordered": 7} if "JSON Schema" in schema else "Some words."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_the_links_lead_somewhere(page, monkeypatch, request):
    if page.name == "knowledge.md":
        request.getfixturevalue("embedder")
    model = ScriptedModel(stand_in, price=Price(1, 1))
    monkeypatch.setenv("CREWGRAPH_MODEL", "any")
    monkeypatch.setattr("crewgraph.nodes.agent.as_model", lambda it: it if isinstance(it, ScriptedModel) else model)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": __name__})
    for text in blocks(page, "yaml"):
        with open("crew.yaml", "w") as file:
            file.write(text)
        load("crew.yaml").validate()
    for line in re.findall(r"^(?:uv run .*?)?crewgraph (.*)", "\n".join(blocks(page, "sh")), re.MULTILINE):
        assert parse(shlex.split(line)).handler
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower()
    tests = "".join(path.read_text() for path in (ROOT / "tests").glob("*.py"))
    assert all(f"def {name}(" in tests for name in re.findall(r"`(test_\w+)`", page.read_text()))


def test_the_public_names_are_frozen():
    for module, names in PUBLIC.items():
        assert sorted(importlib.import_module(f"crewgraph{module}").__all__) == names.split()


def entry(name, thing):
    about = " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())
    if not (inspect.isfunction(thing) or (inspect.isclass(thing) and inspect.isfunction(thing.__init__))):
        return f"- `{name}`" + f": {about}" * inspect.isclass(thing)
    parameters = [
        it.replace(annotation=it.empty) for it in inspect.signature(thing).parameters.values() if it.name != "self"
    ]
    signature = re.sub(r"<[^=]*?>(?=[,)])", "...", str(inspect.Signature(parameters)))
    made = (inspect.isclass(thing) and issubclass(thing, Exception)) or name in ("Context", "Result", "Trial", "Store")
    return f"- `{name}{'' if made else signature}`: {'' if about.startswith(f'{name}(') else about}".rstrip(": ")


def reference():
    lines = []
    for module, names in PUBLIC.items():
        lines += ["", f"## crewgraph{module}", ""]
        for name in names.split():
            thing = getattr(importlib.import_module(f"crewgraph{module}"), name)
            lines += [
                entry(name, thing),
                *(f"  {entry(it, getattr(thing, it))}" for it in METHODS.get(name, "").split()),
            ]
    return "\n".join([*lines, ""])


def test_the_reference_is_current():
    written, generated = (ROOT / "docs/reference.md").read_text().split(MARK)
    commands = re.findall(r"^    (\w+) ", subprocess.check_output([*CLI, "--help"], text=True), re.MULTILINE)
    assert generated == reference() and len(commands) > 15 and all(f"`{name}" in written for name in commands)


if __name__ == "__main__":
    path = ROOT / "docs/reference.md"
    path.write_text(path.read_text().split(MARK)[0] + MARK + reference())
