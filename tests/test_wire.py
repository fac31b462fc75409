import asyncio
import email.utils
import json
import random
import subprocess
import sys
import time

import pytest
from helpers import Crash, failing, mailer, results, write
from provider import Provider, Say

from crewgraph import Agent, Attachment, Crew, Model, Price, Task, tool
from crewgraph.errors import RunFailed
from crewgraph.models import gate, prices, via_litellm

NAMES = ["mock", "hosted_vllm/mock", "anthropic/claude-sonnet-5"]
every_route = pytest.mark.parametrize("name", NAMES, ids=["direct", "litellm-openai", "litellm-anthropic"])


@tool(read_only=True)
def add(a: int = 0, b: int = 0) -> int:
    return a + b


@every_route
def test_tools_streaming_and_usage(provider, name):
    model = provider.model(
        Say(calls=[("add", {"a": 1}), ("add", {"b": 2})], thinking="let me see"), "it is three", name=name
    )
    events = list(Agent("a", model, instructions="Be brief.", tools=[add]).stream("sum"))
    result = events[-1].data["result"]
    assert result.output == "".join(event.data["text"] for event in events if event.type == "text") == "it is three"
    assert "".join(event.data["text"] for event in events if event.type == "reasoning") == "let me see"
    assert (result.usage.input_tokens, result.usage.output_tokens) == (provider.input_tokens, provider.output_tokens)
    assert result.usage.usd == pytest.approx(provider.usd) and not result.usage.estimated


@every_route
def test_a_stream_that_closes_in_mid_sentence_is_retried(provider, name):
    assert Agent("a", provider.model(Say("half a sentence", cut=True), "whole", name=name)).run("go").output == "whole"
    with pytest.raises(RunFailed, match="Resume the run"):
        Agent("a", provider.model(Say("half a sentence", cut=True), name=name, retries=0)).run("go")


@every_route
def test_only_we_retry_and_only_what_may_pass(provider, name):
    model = provider.model(lambda _: Say("down", status=500), name=name, retries=2)
    with pytest.raises(RunFailed, match="HTTP 500") as caught:
        Agent("a", model).run("go")
    assert len(provider.requests) == caught.value.result.usage.refused_calls == 3
    with pytest.raises(RunFailed, match=r"bad \[key\]") as caught:
        Agent("a", provider.model(Say("bad sk-secret-1", status=401), name=name, api_key="sk-secret-1")).run("go")
    assert len(provider.requests) == 4
    with open(".crewgraph/runs.db", "rb") as store:
        assert b"sk-secret-1" not in store.read()


@every_route
def test_a_truncated_answer_is_no_result(provider, name):
    with pytest.raises(RunFailed, match="cut off at its output limit"):
        Agent("a", provider.model("word " * 100, name=name, max_output_tokens=20)).run("go")


@every_route
def test_retry_after_is_honoured(provider, name):
    events = list(
        Agent("a", provider.model(Say(status=429, headers={"Retry-After": "0.25"}), "ok", name=name)).stream("go")
    )
    assert [event.data["seconds"] for event in events if event.type == "retry"] == [0.25]


@pytest.mark.parametrize("arguments", ['{"a": 1', '```json\n{"a": 1}\n```', "", "[1]", "null", '"a"'])
def test_broken_arguments_never_run_with_defaults(provider, arguments):
    result = Agent("a", provider.model(Say(calls=[("add", arguments)]), "done"), tools=[add]).run("go")
    assert result.usage.tool_calls == 0 and "Send a plain JSON object" in results(provider.requests[-1])[0]


def test_a_tool_without_parameters_takes_empty_arguments(provider):
    Agent("a", provider.model(Say(calls=[("now", "")]), "done"), tools=[tool(lambda: "noon", name="now")]).run("go")
    assert results(provider.requests[-1]) == ["noon"]


def test_empty_and_repeated_ids_are_replaced(provider):
    turn = Say(calls=[("add", {"a": 1}, ""), ("add", {"a": 2}, "same"), ("add", {"a": 3}, "same")])
    assert Agent("a", provider.model(turn, turn, "done"), tools=[add]).run("go").output == "done"
    assert results(provider.requests[-1]) == list("123123")
    assert provider.requests[-1]["messages"][1]["tool_calls"][1]["id"] == "same"


def test_signed_thinking_goes_back_unchanged_after_a_resume(provider):
    model = provider.model(Say(calls=[("flaky", {})], thinking="deep thought"), "done", name=NAMES[2])
    agent = Agent("a", model, tools=[tool(failing(1, error=Crash)[0], read_only=True)])
    with pytest.raises(Crash):
        agent.run("go", run_id="r")
    agent.resume("r")
    block = provider.requests[-1]["messages"][1]["content"][0]
    assert block == {"type": "thinking", "thinking": "deep thought", "signature": "SIG=="}


def test_a_signature_in_an_id_is_kept_but_a_fallback_gets_a_valid_id(provider):
    signed = "call_1__thought__" + "a+/=" * 40
    with Provider() as other:
        model = provider.model(
            Say(calls=[("add", {}, signed)], thinking="hm"),
            Say(status=503),
            retries=0,
            fallbacks=[other.model("done", name="spare")],
        )
        result = Agent("a", model, tools=[add]).run("go")
    assert provider.requests[-1]["messages"][1]["tool_calls"][0]["id"] == signed
    sent = other.requests[0]["messages"][1]
    assert len(sent["tool_calls"][0]["id"]) <= 40 and "reasoning_content" not in sent
    assert result.costs["model"]["spare"].calls == 1


def test_the_breaker_passes_over_a_dead_model_until_it_cools_off(provider, monkeypatch):
    monkeypatch.setattr(gate, "COOL_OFF", 1)
    with Provider() as other:
        agent = Agent(
            "a", provider.model(lambda _: Say(status=503), retries=1, fallbacks=[other.model(lambda _: "spare")])
        )
        assert [agent.run("go", store=":memory:").output for _ in range(4)] == ["spare"] * 4
        assert len(provider.requests) == 2
        provider.script = lambda _: "back"
        time.sleep(1.05)
        assert agent.run("go").output == "back"


def test_an_outage_is_not_absorbed_by_on_error_and_the_run_resumes(provider):
    send, sent = mailer()
    agent = Agent(
        "a", provider.model(Say(calls=[("send", {"to": "x"})]), Say(status=503), "done", retries=0), tools=[send]
    )
    crew = Crew("c", [Task("t", agent, "go", on_error="collect")])
    with pytest.raises(RunFailed, match="503"):
        crew.run(run_id="r")
    assert crew.resume("r").output == "done" and sent == ["x"]


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_a_429_is_one_wait_shared_by_all_callers(provider, form):
    times = []

    def script(_):
        times.append(time.time())
        if len(times) > 1:
            return "ok"
        times.append(int(times[0]) + 2 if form == "date" else times[0] + 1)
        return Say(
            status=429,
            headers={"Retry-After": email.utils.formatdate(times[1], usegmt=True) if form == "date" else "1"},
        )

    agent = Agent("a", provider.model(script))
    late = [Task(f"t{n}", agent, "{pause}") for n in range(9)]
    Crew("c", [Task("first", agent, "go"), Task("pause", lambda: time.sleep(0.5) or "go"), *late]).run()
    assert len(times) == 12 and min(times[2:]) >= times[1] - 0.02


def test_rpm_and_tpm_are_shared_by_models_of_one_name(provider, monkeypatch):
    monkeypatch.setattr(gate, "WINDOW", 0.6)
    for name, limit in (("a", {"rpm": 3}), ("b", {"tpm": 2500, "max_output_tokens": 10})):
        times = []
        tasks = [
            Task(
                f"t{n}",
                Agent(
                    "a", provider.model(lambda _, times=times: times.append(time.time()) or "ok", name=name, **limit)
                ),
                "x" * 4000,
            )
            for n in range(4)
        ]
        Crew("c", tasks).run()
        assert times[-1] - times[0] > 0.45


@pytest.mark.parametrize(
    ("say", "limit"), [(Say("slow", delay=30), "timeout"), (Say("a stall", stall=True), "stall_timeout")]
)
def test_timeouts_are_retried(provider, say, limit):
    result = Agent("a", provider.model(say, "ok", **{limit: 0.3})).run("go")
    assert result.output == "ok" and result.usage.estimated


@pytest.mark.parametrize("name", NAMES[:2])
def test_usage_is_counted_per_call_and_missing_usage_is_estimated(provider, name):
    model = provider.model(lambda body: Say("an answer", usage="quiet" not in str(body)), name=name)
    result = Crew("c", [Task("x", Agent("a", model), "loud"), Task("y", Agent("b", model), "quiet")]).run()
    a, b = result.costs["agent"]["a"], result.costs["task"]["y"]
    assert (a.calls, a.estimated, b.calls, b.estimated) == (1, False, 1, True)
    assert b.input_tokens and b.output_tokens and b.usd
    assert Agent("a", provider.model("hi", price=None)).run("go").usage.usd is None


async def test_a_litellm_callback_of_the_users_still_hears_of_calls(provider, monkeypatch):
    litellm, heard = via_litellm.library(), asyncio.Event()

    async def callback(*_, **__):
        heard.set()

    monkeypatch.setattr(litellm, "success_callback", [callback])
    monkeypatch.setattr(litellm, "_async_success_callback", [])
    assert (await Agent("a", provider.model("hi", name=NAMES[1])).arun("go")).output == "hi"
    await asyncio.wait_for(heard.wait(), 20)


def test_each_token_is_in_one_price_class(provider):
    price = Price(10, 100, cache_read=1, cache_write=20, reasoning=200)
    details = {
        "prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300},
        "completion_tokens_details": {"reasoning_tokens": 40},
    }
    for streamed in (True, False):
        say = Say("hi", usage={"prompt_tokens": 1000, "completion_tokens": 50, **details}, streamed=streamed)
        usage = Agent("a", provider.model(say, price=price)).run("go").usage
        assert usage.usd == pytest.approx((100 * 10 + 600 + 300 * 20 + 10 * 100 + 40 * 200) / 1e6)
    say = Say(
        "hi",
        usage={"input_tokens": 100, "cache_read_input_tokens": 600, "cache_creation_input_tokens": 300, "billed": 10},
    )
    usage = Agent("a", provider.model(say, name=NAMES[2], price=price)).run("go").usage
    assert usage.input_tokens == 1000 and usage.usd == pytest.approx((1000 + 600 + 6000 + 1000) / 1e6)


def test_claude_gets_cache_markers_that_do_not_pile_up(provider):
    script = [*(Say(calls=[("add", {"a": n})]) for n in range(5)), "done"]
    Agent("a", provider.model(*script, name=NAMES[2]), instructions="Rules.", tools=[add]).run("go")
    request = provider.requests[-1]
    assert "cache_control" in json.dumps(request["system"]) and "cache_control" in json.dumps(request["messages"][-1])
    assert json.dumps(request).count("cache_control") == 2


def test_images_and_pdfs_are_attached(provider, tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    (tmp_path / "b.pdf").write_bytes(b"%PDF-1.4")

    def scan() -> Attachment:
        return Attachment.read("b.pdf")

    agent = Agent("a", provider.model("seen", "seen", name=NAMES[2]))
    photo = Attachment.read("a.png")
    Crew("c", [Task("scan", scan), Task("t", agent, "Compare {photo} and {scan}")]).run({"photo": photo})
    parts = provider.requests[0]["messages"][0]["content"]
    assert [part["type"] for part in parts] == ["text", "image", "document"] and "[attached: a.png]" in parts[0]["text"]
    agent.run({"photo": vars(photo)})
    assert [part["type"] for part in provider.requests[1]["messages"][0]["content"]] == ["text"]


def test_the_openai_key_is_not_sent_to_other_servers(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-real")
    assert Agent("a", provider.model("h\ud83d\ude00", name="openai/mock")).run("lone \ud800").output == "h😀"
    assert "Authorization" not in provider.headers[0] and provider.requests[0]["model"] == "mock"


def test_prices_come_from_litellms_table():
    table = json.loads(prices.table_path().read_bytes())
    for name in [*random.Random(1).sample(sorted(table), 150), *list(table)[:1], *list(table)[-1:]]:
        assert prices.listing(name) == table[name]
    model = Model("openai/gpt-5.5")
    assert model.price.input == pytest.approx(table["gpt-5.5"]["input_cost_per_token"] * 1e6)
    assert model.price.tiers[0][0] == 272_000 and model.context_tokens == table["gpt-5.5"]["max_input_tokens"]
    assert Model("groq/gpt-5.5").price is None


def test_litellm_loads_late_stays_offline_and_leaves_stderr_clean(provider):
    provider.script = lambda _: "hi"
    write(".env", "LEAKED=1")
    source = f"""
        import os, sys
        hosts = set()
        sys.addaudithook(lambda name, args: name == "socket.getaddrinfo" and hosts.add(args[0]))
        from crewgraph import Agent, Model
        heavy = {{"litellm", "networkx", "aiohttp", "pydantic", "rich", "opentelemetry", "graphviz", "tenacity"}}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
        for name in {NAMES[1:]} * 2:
            print(Agent("a", Model(name, base_url="{provider.url}", api_key="k")).run("go").output)
        assert "LEAKED" not in os.environ and hosts <= {{"127.0.0.1"}}, hosts
    """
    done = subprocess.run([sys.executable, write("main.py", source)], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("hi\n" * 4, "")
