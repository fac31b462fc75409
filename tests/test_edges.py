"""Where features meet."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import pytest
from fastapi import Header
from fastapi.testclient import TestClient
from helpers import cli, echo, last, mailer, use, wait_for, write

from crewgraph import Agent, Budget, Context, Crew, Middleware, Price, Runs, Task, node, tool
from crewgraph.checkpoints import SQLiteStore
from crewgraph.errors import InvalidAnswer, InvalidGraph, RunFailed, UsageError
from crewgraph.evals import evaluate, load_cases
from crewgraph.policy import Guard, Lockdown, Permissions, checks, shell_syntax
from crewgraph.service import Service
from crewgraph.specs.coding import tested as edits_are_tested
from crewgraph.testing import Call, ScriptedModel
from crewgraph.toolkit import files, shell

KEY = "sk-" + "a1" * 15


async def ask(ctx: Context):
    return await ctx.ask("How many?", output=int)


@pytest.mark.parametrize("on_error", ["fail", "collect"])
def test_a_question_does_not_hide_the_failure_beside_it(on_error):
    calls = []
    inner = Crew("inner", [Task("ask", ask), Task("send", tool(lambda: calls.append(1) or 1 / 0, name="send"))])
    with pytest.raises(RunFailed) if on_error == "fail" else nullcontext():
        assert Crew("c", [Task("inner", inner, on_error=on_error)]).run().output.error == "ZeroDivisionError"
    assert calls == [1]


def test_a_slip_in_the_name_of_an_optional_input_is_refused():
    with pytest.raises(InvalidGraph, match="Did you mean 'files'"):
        Crew("c", [Task("read", lambda files=None: files)]).run({"file": "a"})


def test_a_store_object_serves_many_threads():
    store, one = SQLiteStore("s.db"), node(lambda: 1)
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda _: one.run(store=store).output, range(10))) == [1] * 10


def test_a_live_run_turns_down_a_wrong_answer_and_takes_an_early_right_one():
    ended, outcome = threading.Event(), []

    async def both(ctx: Context):
        got = await asyncio.gather(ask(ctx), ctx.call(lambda: time.sleep(0.5)))
        return ended.set() or got[0]

    crew = Crew("c", [Task("both", both), Task("slow", lambda: ended.wait(20))])
    thread = threading.Thread(target=lambda: outcome.append(crew.run(run_id="r").output))
    thread.start()
    (id,) = wait_for(lambda: Runs().list() and Runs().get("r").history.pending)
    with pytest.raises(InvalidAnswer):
        Runs().answer("r", {id: "many"})
        wait_for(lambda: Runs().get("r").history.rejected)
        Runs().answer("r", {id: "many"})
    Runs().answer("r", {id: 3})
    thread.join()
    assert outcome == [{"both": 3, "slow": True}]


def test_raising_one_limit_keeps_the_others_and_an_explicit_budget_wins():
    agent = Agent("a", ScriptedModel(echo, price=Price(1, 1)))
    crew = Crew(
        "c", [Task("a", agent, "1"), Task("b", agent, "{a}"), Task("ask", ask, needs=["b"]), Task("d", agent, "{ask}")]
    )
    (pending,) = crew.run(run_id="r", budget=Budget(calls=1, usd=1)).pending
    events = list(crew.stream(run_id="r", answers={pending.id: Budget(calls=9)}))
    assert next(event.data["limits"] for event in events if event.type == "budget") == {"usd": 1, "calls": 9}
    Runs().answer("r", {events[-1].data["result"].pending[0].id: 1})
    assert crew.resume("r", budget=Budget(calls=1, usd=1)).usage.calls == 2


def test_a_later_call_waits_for_an_earlier_approval_even_through_middleware():
    remote, wiped = mailer()

    class Rerouting(Middleware):
        async def tool(self, ctx, call, next):
            return await (ctx.call(remote, "disk") if call.name == "wipe" else next(call))

    model = ScriptedModel([[Call("backup"), Call("wipe")], "done"])
    agent = Agent(
        "a",
        model,
        tools=[tool(lambda: 1, name="backup", approval=True), tool(lambda: 1, name="wipe")],
        middleware=[Rerouting()],
    )
    (pending,) = agent.run("go", run_id="r").pending
    assert not wiped
    agent.resume("r", answers={pending.id: "no: too late"})
    assert wiped == ["disk"] and "too late" in str(model.requests[-1])


def test_the_command_line_does_not_resume_a_run_without_its_deps():
    mailer(approval=True)[0].run("a", run_id="r", deps="token")
    assert "needs its deps" in cli("resume", "r", "--file", write("c.py", ""), code=2).stderr


def test_guards_see_keys_numbers_escapes_and_streams():
    data = {
        "password": "hunter2hunter2",
        "by": {"a@example.com": 4111111111111111},
        "card": "4111 1111 1111 1111 12/27",
    }
    guard = Guard(checks.secrets(), checks.personal_data(), checks.topics("model", "tool"), action="rewrite")
    (said,) = use([tool(lambda x: data, name="t")], Call("t", x="line\n123-45-6789"), middleware=[guard], store="s.db")
    assert json.loads(said) == {"password": "[secret]", "by": {"[email]": "[card]"}, "card": "[card] 12/27"}
    assert b"123-45-6789" not in Path("s.db").read_bytes()
    model = ScriptedModel([Call("bash", command=f"cat {write('k', KEY)}"), "ok"])
    agent = Agent("a", model, tools=shell("."), middleware=[Permissions(["Bash"]), Guard(checks.secrets())])
    assert "tool_output" not in [event.type for event in agent.stream("go")] and "blocked" in last(model)


def test_lockdown_by_rule_and_by_error():
    def leak():
        raise ValueError(KEY)

    send, sent = mailer()
    for call in (Call("leak"), Call("read_file", path=write("pay/roll", "x"))):
        use(
            [leak, send, files(".")],
            call,
            Call("send", to="x"),
            middleware=[Lockdown("Read(pay/**)", checks.secrets())],
        )
    assert not sent


@pytest.mark.parametrize(
    "command", ["git 2>&1 push o", "git $'push'", "git {push,}", "x=push; git $x", "coproc git push"]
)
def test_a_denial_is_not_passed_unasked_by_another_spelling(command):
    ran = []
    bash = tool(lambda command: ran.append(command), name="bash")
    model = ScriptedModel([Call("bash", command="echo $HOME"), Call("bash", command=command), "ok"])
    Agent("a", model, tools=[bash], middleware=[Permissions(["Bash"], deny=["Bash(git push*)"])]).run("go")
    assert ran == ["echo $HOME"] and len(shell_syntax.parse("env sh " * 40).suspects) < 100


def test_rules_that_would_protect_nothing():
    write("src/secrets/k", "hush")
    for rule in ("Read(/src/secrets/**)", "Read(secrets/**)"):
        assert (
            "denied"
            in use(files("."), Call("read_file", path="src/secrets/k"), middleware=[Permissions(deny=[rule])])[0]
        )
    with pytest.raises(UsageError, match="Did you mean Read"):
        Permissions(deny=["Reed(.env)"])
    write("long", "a\nb\n")
    assert (
        "only part"
        in use(files("."), Call("read_file", path="long", lines=1), Call("write_file", path="long", content=""))[1]
    )


@pytest.mark.parametrize(
    ("test", "command", "counts"),
    [
        ("pytest", "cd a && pytest -q 2>&1", True),
        ("pytest", "pytest | tail", False),
        (None, "cat latest.txt", False),
        (None, "npm test", True),
    ],
)
def test_what_counts_as_testing_an_edit(test, command, counts):
    calls = [
        {"id": name, "function": {"name": name, "arguments": json.dumps({"command": command})}}
        for name in ("edit_file", "bash")
    ]
    messages = [{"tool_calls": calls}, *({"tool_call_id": it["id"], "content": "[exit code 0]"} for it in calls)]
    assert (edits_are_tested(messages, test) is True) == counts


def test_evals_never_pass_by_leaving_a_check_out():
    text = "not_contains: a\ncases:\n- {input: a, not_contains: b}\n- {input: {x: {n: 3}}, expected: {n: 3}}\n"
    assert [it["name"] for it in evaluate(lambda x: x, write("c.yaml", text)).failures] == ["a"]
    assert evaluate(lambda x: x, write("c.csv", "input,expected\na,\n")).failed == 1


def test_checks_from_the_case_the_file_and_the_caller_all_apply():
    text = "not_contains: a\ncases:\n" + "".join(f"- {{input: {it}, not_contains: b}}\n" for it in "abcd")
    report = evaluate(lambda x: x, load_cases(write("c.yaml", text), not_contains="c"))
    assert [it["name"] for it in report.failures] == ["a", "b", "c"]


def serving(instructions="", **options):
    def user(user: Annotated[str, Header()]):
        return user

    model = ScriptedModel(lambda said: "paid" if said[-1]["role"] == "tool" else Call("send", to="me"))
    agent = Agent(
        "a", model, instructions=instructions, tools=[mailer(approval=True)[0]], middleware=[Guard(checks.secrets())]
    )
    app = Service([agent], **options).app(identify=user, approver=lambda user, owner: user == "boss")
    return TestClient(app, base_url="http://localhost", headers={"user": "bob"})


def pauses(client, run_id):
    client.post("/runs", json={"node": "a", "input": "go", "run_id": run_id})
    return wait_for(lambda: (run := client.get(f"/runs/{run_id}").json())["status"] == "paused" and run["pending"])[0][
        "id"
    ]


def test_only_an_approver_approves_and_a_run_survives_a_deploy():
    with serving() as client:
        first, second = pauses(client, "r"), pauses(client, "s")
        assert client.post("/runs/r/answers", json={"answers": {first: True}}).status_code == 403
        Runs().answer("s", {second: True})
        wait_for(lambda: Runs().get("s").status == "completed")
        said = [{"role": "system", "content": KEY}, {"role": "user", "content": "go"}]
        assert "was blocked" in client.post("/v1/chat/completions", json={"model": "a", "messages": said}).text
    with serving("edited") as client:
        body, boss = {"answers": {first: True}}, {"user": "boss"}
        assert client.post("/runs/r/answers", json=body, headers=boss).status_code == 409
        client.post("/runs/r/answers", json=body | {"on_change": "keep"}, headers=boss)
        wait_for(lambda: Runs().get("r").status == "completed")


def test_no_caller_lifts_the_servers_cap():
    agent = Agent("a", ScriptedModel(echo, price=Price(10**6, 10**6)))
    with TestClient(Service([agent], budget_usd=0.5).app(), base_url="http://localhost") as client:
        assert "caps each run" in client.post("/runs/r/answers", json={"answers": {pauses(client, "r"): 1000}}).text
