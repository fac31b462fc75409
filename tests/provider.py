"""A model provider on loopback. It speaks the OpenAI and Anthropic protocols, keeps its own bill, and can misbehave."""

import asyncio
import inspect
import json
import threading
from dataclasses import dataclass, field

from aiohttp import web

from crewgraph import Model, Price

PRICE = Price(2, 10)


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments as a dict or raw text[, id])
    delay: float = 0
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut: bool = False
    stall: bool = False
    finish: str | None = None
    usage: dict | bool = True
    thinking: str = ""
    streamed: bool = True


class Provider:
    def __init__(self):
        self.script = []
        self.requests = []
        self.headers = []
        self.input_tokens = self.output_tokens = self.active = self.peak = 0
        self.context = None
        self.bytes_per_token = 4

    def model(self, *script, name="mock", **options):
        """`script` is replies, or one function of the request."""
        self.script = script[0] if script and callable(script[0]) else list(script)
        anthropic = name.startswith("anthropic/")
        options = {"price": PRICE, "base_url": self.url + ("" if anthropic else "/v1"), **options}
        return Model(name, **({"api_key": "test-key-123"} if anthropic else {}) | options)

    @property
    def usd(self):
        return (self.input_tokens * PRICE.input + self.output_tokens * PRICE.output) / 1e6

    def __enter__(self):
        self.loop = asyncio.new_event_loop()
        app = web.Application(client_max_size=1 << 28)
        app.router.add_post("/{path:.*}", self.handle)
        self.runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
        self.loop.run_until_complete(self.runner.setup())
        self.loop.run_until_complete(web.TCPSite(self.runner, "127.0.0.1", 0, backlog=1024).start())
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self.runner.cleanup(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    async def handle(self, request):
        body = await request.json()
        self.requests.append(body)
        self.headers.append(request.headers)
        if request.path.endswith("/embeddings"):
            self.input_tokens += (tokens := sum(len(text) // 4 + 1 for text in body["input"]))
            rows = [
                {"index": at, "embedding": [text.count(it) - 0.5 for it in "aeiou"]}
                for at, text in enumerate(body["input"])
            ]
            return web.json_response(
                {
                    "object": "list",
                    "model": "e",
                    "data": rows,
                    "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
                }
            )
        anthropic = request.path.endswith("/messages")
        if problem := not anthropic and malformed(body["messages"]):
            return web.json_response({"error": {"message": problem}}, status=400)
        inputs = len(json.dumps([body["messages"], body.get("tools")], separators=",:")) // self.bytes_per_token
        if self.context and inputs > self.context:
            return web.json_response({"error": {"code": "context_length_exceeded", "message": "too long"}}, status=400)
        say = self.script(body) if callable(self.script) else self.script.pop(0)
        say = await say if inspect.isawaitable(say) else say
        say = say if isinstance(say, Say) else Say(say if isinstance(say, str) else json.dumps(say))
        if say.status != 200:
            error = {"type": "error", "error": {"type": "api_error", "message": say.text}}
            return web.json_response(error, status=say.status, headers=say.headers)

        calls = [
            (
                name,
                given if isinstance(given, str) else json.dumps(given),
                id[0] if id else f"id{len(self.requests)}x{at}",
            )
            for at, (name, given, *id) in enumerate(say.calls)
        ]
        text, finish = say.text, say.finish or ("tool_calls" if calls else "stop")
        outputs = -(-len(text) // 4) + 5 * len(calls)
        if outputs > (limit := body.get("max_tokens") or body.get("max_completion_tokens") or outputs):
            text, calls, outputs, finish = text[: limit * 4], [], limit, "length"
        self.input_tokens += inputs
        self.output_tokens += outputs
        self.active += 1
        self.peak = max(self.peak, self.active)
        try:
            await asyncio.sleep(say.delay)
        finally:
            self.active -= 1
        events = list((anthropic_events if anthropic else openai_events)(say, text, calls, finish, inputs, outputs))
        if not say.streamed:
            choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish}
            return web.json_response({"choices": [choice], "usage": events[-1]["usage"]})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events[: 3 if anthropic else 2] if say.cut or say.stall else events:
            await response.write((f"event: {event['type']}\n" * anthropic if anthropic else "").encode())
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        if say.stall:
            await asyncio.sleep(60)
        if not anthropic and not say.cut:
            await response.write(b"data: [DONE]\n\n")
        return response


def malformed(messages):
    """What a real provider refuses: a call without exactly one result, a repeated id, broken arguments."""
    owed, seen = [], set()
    for message in messages:
        if message["role"] == "tool":
            if not owed or owed.pop(0) != message["tool_call_id"]:
                return "a tool result without its call"
        elif owed:
            break
        for call in message.get("tool_calls", ()):
            if (
                not call["id"]
                or call["id"] in seen
                or not isinstance(json.loads(call["function"]["arguments"] or "{}"), dict)
            ):
                return "a bad tool call"
            seen.add(call["id"])
            owed.append(call["id"])
    return "a tool call without its result" if owed else None


def halves(text):
    return [part for part in (text[: len(text) // 2], text[len(text) // 2 :]) if part]


def openai_events(say, text, calls, finish, inputs, outputs):
    base = {"id": "chat-1", "object": "chat.completion.chunk", "created": 1, "model": "mock"}

    def chunk(delta, finish=None):
        return base | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk({"role": "assistant", "content": ""})
    yield from (chunk({"reasoning_content": part}) for part in halves(say.thinking))
    yield from (chunk({"content": part}) for part in halves(text))
    for at, (name, arguments, id) in enumerate(calls):
        yield chunk(
            {"tool_calls": [{"index": at, "id": id, "type": "function", "function": {"name": name, "arguments": ""}}]}
        )
        yield from (
            chunk({"tool_calls": [{"index": at, "function": {"arguments": part}}]}) for part in halves(arguments)
        )
    yield chunk({}, finish)
    if say.usage:
        extra = say.usage if isinstance(say.usage, dict) else {}
        yield base | {"choices": [], "usage": {"prompt_tokens": inputs, "completion_tokens": outputs} | extra}


def anthropic_events(say, text, calls, finish, inputs, outputs):
    usage = {"input_tokens": inputs, "output_tokens": 1} | (say.usage if isinstance(say.usage, dict) else {})
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude", "content": [], "usage": usage}
    yield {"type": "message_start", "message": message}
    blocks = []
    if say.thinking:
        deltas = [{"type": "thinking_delta", "thinking": part} for part in halves(say.thinking)]
        blocks.append(
            ({"type": "thinking", "thinking": ""}, [*deltas, {"type": "signature_delta", "signature": "SIG=="}])
        )
    if text:
        blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": part} for part in halves(text)]))
    for name, arguments, id in calls:
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in halves(arguments)]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": {}}, deltas))
    for at, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": at, "content_block": block}
        yield from ({"type": "content_block_delta", "index": at, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": at}
    reason = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}[finish]
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": reason},
        "usage": {"output_tokens": usage.get("billed", outputs)},
    }
    yield {"type": "message_stop"}
