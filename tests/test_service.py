import base64
import hmac
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime

import httpx
import openai
import pytest
from helpers import CLI, cli, lines, reaches, wait_for, write
from servers import free_port, running

from crewgraph import Runs
from crewgraph.errors import UsageError
from crewgraph.service import Schedule, Webhook

APP = """
import asyncio, os
from crewgraph import *
from crewgraph.service import Webhook
from crewgraph.testing import ScriptedModel

parrot = Agent("parrot", ScriptedModel(lambda said: "|".join(it["content"] for it in said), price=Price(1, 1)))

@tool(approval=True)
def send(draft: str) -> str:
    return f"sent {draft}"

async def first(n):
    print(n, file=open("log", "a"), flush=True)
    return n

async def second(first):
    while not os.path.exists("go"):
        await asyncio.sleep(0.02)
    return first

async def count(ctx: Context):
    return await ctx.ask("How many?", output=int)

letter = Crew("letter", [Task("draft", parrot, "{topic}"), Task("sent", send)])
slow = Crew("slow", [Task("first", first), Task("second", second)])
asker = node(count, name="asker")
hook = Webhook("push", parrot, secret="hush", when=lambda body: body["ref"] == "main", input=lambda body: body["ref"])
"""


@contextmanager
def served(*flags, port=None):
    write("app.py", APP)
    port = port or free_port()
    targets = [f"app.py:{name}" for name in ("letter", "parrot", "slow", "asker")]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30)
    with running([*CLI, "serve", *targets, "--port", port, *flags], port) as client.process, client:
        yield client


def events(client, run_id, after=0):
    text = client.get(f"/runs/{run_id}/events", headers={"Last-Event-ID": str(after)}).text
    blocks = [dict(line.split(": ", 1) for line in block.split("\n")) for block in text.split("\n\n") if block]
    return [(int(block["id"]), json.loads(block["data"])) for block in blocks if "id" in block]


def test_a_runs_life_over_http():
    with served() as client:
        body = {"node": "letter", "input": {"topic": "bees"}, "run_id": "r"}
        with ThreadPoolExecutor(4) as pool:
            assert sorted(pool.map(lambda _: client.post("/runs", json=body).status_code, range(4))) == [200] * 3 + [
                202
            ]
        before = events(client, "r")
        (pending,) = before[-1][1]["data"]["pending"]
        assert client.post("/runs", json=body | {"input": "wasps"}).status_code == 409
        assert client.post("/runs/r/answers", json={"answers": {"nope": True}}).status_code == 422
        client.post("/runs/r/answers", json={"answers": {pending["id"]: True}})
        after = events(client, "r", before[-1][0])
        assert before[:-1] + after == events(client, "r") and after[-1][1]["data"]["output"] == "sent bees"
        assert client.get("/runs/r").json() == json.loads(cli("show", "r", "--json").stdout)
        client.post("/runs/r/fork", json={"from": "sent", "run_id": "f"})
        assert reaches(client, "f", "paused")["usage"]["calls"] == 0
        page = client.get("/runs?limit=1").json()
        assert [page["runs"][0]["run_id"], client.get(f"/runs?offset={page['next']}").json()["runs"][0]["run_id"]] == [
            "f",
            "r",
        ]

        client.post("/runs", json={"node": "asker", "run_id": "q"})
        id = reaches(client, "q", "paused")["pending"][0]["id"]
        assert "integer" in client.post("/runs/q/answers", json={"answers": {id: "many"}}).text
        client.post("/runs", json={"node": "slow", "input": 1, "run_id": "s"})
        assert client.post("/runs/s/cancel").json()["status"] == "cancelled"
        write("go", "")
        client.post("/runs/s/resume")
        assert reaches(client, "s", "completed")["output"] == 1
        assert "/runs/{run_id}/events" in client.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_restarted_server_finishes_every_accepted_run(number):
    with served("--max-running", 3, "--max-queued", 3) as client:
        codes = [
            client.post("/runs", json={"node": "slow", "input": n, "run_id": f"r{n}"}).status_code for n in range(7)
        ]
        assert codes == [202] * 6 + [429]
        wait_for(lambda: all(client.get(f"/runs/r{n}").json()["tasks"].get("second") == "running" for n in range(3)))
        client.process.send_signal(number)
        client.process.wait(20)
    write("go", "")
    with served() as client:
        assert [reaches(client, f"r{n}", "completed")["output"] for n in range(6)] == list(range(6))
    assert sorted(lines("log")) == list("012345")


def test_the_door():
    write("app.py", APP)
    assert "needs --api-key" in cli("serve", "app.py:parrot", "--host", "0.0.0.0", code=2).stderr
    with served("--api-key", "k") as client:
        assert [client.get(path).status_code for path in ("/runs", "/v1/models", "/health", "/")] == [
            401,
            401,
            200,
            200,
        ]
        client.headers["Authorization"] = "Bearer k"
        for headers in ({"Host": "evil.test"}, {"Origin": "http://evil.test"}, {"Origin": "null"}):
            assert client.post("/runs", json={"node": "parrot", "input": "x"}, headers=headers).status_code == 403
        json_type = {"Content-Type": "application/json"}
        assert client.post("/runs", content=iter([b" " * 10**6] * 11), headers=json_type).status_code == 413
        assert client.post("/runs", content=b"[" * 10**5, headers=json_type).status_code in (400, 422)
        assert client.post("/runs", json={"node": "app.py:send"}).status_code == 404
        assert "{topic}" in client.post("/runs", json={"node": "letter", "run_id": "x"}).text
        assert client.get("/runs").json()["runs"] == []


def test_the_openai_sdk():
    with served() as client:
        sdk = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="none")
        messages = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
        assert "letter" in [model.id for model in sdk.models.list()]
        whole = sdk.chat.completions.create(model="parrot", messages=messages)
        assert whole.choices[0].message.content == "user|assistant|user" and whole.usage.total_tokens > 0
        *chunks, last = sdk.chat.completions.create(
            model="parrot", messages=messages, stream=True, stream_options={"include_usage": True}
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "user|assistant|user"
        assert last.usage == whole.usage and chunks[-1].choices[0].finish_reason == "stop"
        for stream in (False, True):
            with pytest.raises(openai.APIError, match="call to send"):
                list(sdk.chat.completions.create(model="letter", messages=messages[:1], stream=stream))
    assert len(Runs().list()) == 4


def test_the_page(page):
    with served("--api-key", "k") as client:
        page.goto(f"{client.base_url}/#play")
        page.fill("[name=key]", "k")
        page.click("text=Sign in")
        page.fill("[name=topic]", "<img src=x>")
        page.click("button:text-is('Run')")
        page.wait_for_selector("svg g.paused")
        page.click("nav >> text=Inbox")
        page.wait_for_selector("text=1 waiting")
        page.fill(".card textarea", '{"draft": "<img src=y>"}')
        page.click("text=Approve")
        page.wait_for_selector("text=Nothing is waiting")
        page.click("nav >> text=Runs")
        page.click("tr:has(.completed) a")
        page.wait_for_selector("pre:text-is('sent <img src=y>')")
        assert not page.locator("img").count() and page.locator(".bar").count() == 4


def test_webhooks_are_signed_filtered_and_fire_once():
    def github(ref, id, secret=b"hush"):
        body = json.dumps({"ref": ref}).encode()
        headers = {
            "X-Hub-Signature-256": f"sha256={hmac.digest(secret, body, 'sha256').hex()}",
            "X-GitHub-Delivery": id,
        }
        return client.post("/hooks/push", content=body, headers=headers).status_code

    with served("--api-key", "k") as client:
        assert [github("main", "1"), github("main", "replayed"), github("dev", "2"), github("main", "3", b"x")] == [
            202,
            200,
            200,
            401,
        ]
    assert len(Runs().list()) == 1
    hook = Webhook("h", lambda: 1, secret=f"whsec_{base64.b64encode(b'key').decode()}")
    for age, expected in ((0, "id"), (600, None)):
        stamp = str(int(time.time()) - age)
        mark = base64.b64encode(hmac.digest(b"key", f"id.{stamp}.{{}}".encode(), "sha256")).decode()
        assert (
            hook.delivery(
                {"webhook-id": "id", "webhook-timestamp": stamp, "webhook-signature": f"v1,x v1,{mark}"}, b"{}"
            )
            == expected
        )


def test_cron_follows_its_time_zone():
    schedule = Schedule(lambda: 1, cron="30 2 * * *", tz="Europe/Paris")
    first = schedule.next_after(datetime.fromisoformat("2027-10-30T12:00Z").timestamp())
    assert first == datetime.fromisoformat("2027-10-31T00:30Z").timestamp()
    assert schedule.next_after(first) - first == 25 * 3600  # 2:30 comes twice that night
    with pytest.raises(UsageError, match="Europe/Paris"):
        Schedule(lambda: 1, cron="0 9 * * *", tz="Paris")
