import json
import time

import pytest
from helpers import Crash, echo, failing, last, mailer, results
from provider import Say

from crewgraph import Agent, Budget, Crew, Runs, Session, Task, tool
from crewgraph.errors import RunFailed, SessionBusy
from crewgraph.testing import Call, ScriptedModel, check_crashes


@tool(read_only=True)
def page(n: int) -> str:
    return f"page {n}: " + "text " * 200


def reader(pages):
    """Reads so many pages, two a turn, going by the last that it can see."""

    def reply(request):
        messages = request["messages"]
        if "Summarise" in messages[0]["content"]:
            return "Some pages were read."
        read = int(messages[-1]["content"].split(":")[0][5:]) if messages[-1]["role"] == "tool" else 0
        return Say(calls=[("page", {"n": read + 1}), ("page", {"n": read + 2})]) if read < pages else "finished"

    return reply


@pytest.mark.parametrize(("known", "bytes_per_token"), [(True, 4), (True, 2), (False, 4)])
def test_a_long_conversation_is_compacted_and_the_journal_stays_whole(provider, known, bytes_per_token):
    provider.context, provider.bytes_per_token = 6000, bytes_per_token
    agent = Agent("a", provider.model(reader(80), context_tokens=6000 if known else None), tools=[page])
    result = agent.run("THE TASK", run_id="r", budget=Budget(usd=5))
    assert result.output == "finished" and result.usage.usd == pytest.approx(provider.usd)
    assert result.usage.refused_calls <= (0 if known else 2) and result.usage.calls > 42
    assert "THE TASK" in json.dumps(provider.requests[-1]) and "Some pages" in json.dumps(provider.requests[-1])
    assert sum(step.key.startswith("tool:") and bool(step.value) for step in Runs().get("r").history.root.walk()) == 80


def test_compaction_resumes_at_every_write(provider):
    agent = Agent("a", provider.model(reader(12), context_tokens=2500), tools=[page])
    assert check_crashes(agent, "go") > 14


def test_a_prompt_that_can_never_fit_says_so(provider):
    provider.context = 100
    with pytest.raises(RunFailed, match="does not fit"):
        Agent("a", provider.model("ok")).run("word " * 1000)


def test_an_oversized_result_is_cut_and_can_be_read_in_pages():
    dump = tool(lambda: "a" * 60_000 + "THE END", name="dump", read_only=True)
    model = ScriptedModel([Call("dump"), Call("read_result", id="call_0", offset=50_000), "done"])
    Agent("a", model, tools=[dump]).run("go")
    first, second = results(model.requests[-1])
    assert len(first) < 51_000 and "read_result(id='call_0', offset=50000)" in first and second.endswith("THE END")


def said(model):
    return [message["content"] for message in model.requests[-1]["messages"]]


def test_a_session_has_history_branches_and_expires():
    model = ScriptedModel(lambda messages: echo(messages).upper())
    agent = Agent("a", model)
    for prompt in "ab":
        agent.run(prompt, session="s", run_id=prompt)
    agent.resume("b")
    agent.run("c", session=Session("t", branch_of="s", at_turn=1, expires_after=0.2))
    assert said(model) == list("aAc")
    agent.run("d", session="s")
    assert said(model) == list("aAbBd")
    time.sleep(0.25)
    agent.run("e", session="t")
    assert said(model) == ["e"] and len(Runs().list()) == 5


def test_a_session_has_one_unfinished_run_and_appends_only_on_completion():
    crash, _ = failing(1, error=Crash)
    model = ScriptedModel([Call("flaky"), "one", "two"])
    agent = Agent("a", model, tools=[tool(crash, read_only=True)])
    with pytest.raises(Crash):
        agent.run("first", session="s", run_id="r")
    agent.resume("r")
    send, _ = mailer(approval=True)
    assert Agent("b", ScriptedModel([Call("send", to="x")]), tools=[send]).run("lost", session="s", run_id="p").pending
    with pytest.raises(SessionBusy, match="unfinished run 'p'"):
        agent.run("second", session="s")
    Runs().cancel("p")
    agent.run("second", session="s")
    assert said(model) == ["first", None, "ok", "one", "second"]


def test_a_crews_agents_see_the_session():
    model = ScriptedModel(["one", "two"])
    crew = Crew("c", [Task("t", Agent("a", model))])
    for prompt in ("first", "second"):
        crew.run(prompt, session="s")
    assert said(model)[1] == "one" and last(model) == "second"


def test_a_long_session_is_summarised_once_not_on_every_run(provider):
    provider.context = 2000
    agent = Agent("a", provider.model(lambda _: "reply " * 50, context_tokens=2000))
    usages = [agent.run(f"message {n} " * 30, session="s").usage for n in range(40)]
    assert 40 < sum(usage.calls for usage in usages) < 55 and not any(usage.refused_calls for usage in usages)
