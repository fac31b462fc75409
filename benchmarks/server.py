"""A loopback model server: two tool calls, then "done". The model `talker` streams 500 words instead."""

import asyncio
import socket

import orjson
from aiohttp import web

HEAD = {"id": "c", "created": 1, "model": "mock"}
USAGE = {"prompt_tokens": 50, "completion_tokens": 10, "total_tokens": 60}


def event(delta, finish=None, **more):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    return b"data: %b\n\n" % orjson.dumps(HEAD | {"object": "chat.completion.chunk", "choices": choices} | more)


async def complete(request):
    body = orjson.loads(await request.read())
    if body["model"] == "talker":
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(500):
            await response.write(event({"content": "word "}))
            await asyncio.sleep(0.002)
        await response.write(event({}, "stop", usage=USAGE) + b"data: [DONE]\n\n")
        return response
    if body["model"] == "sleeper":
        await asyncio.sleep(10)
    turn = sum(message["role"] == "tool" for message in body["messages"])
    message, finish = {"role": "assistant", "content": "done"}, "stop"
    if turn < 2 and body.get("tools"):
        function = {"name": "lookup", "arguments": f'{{"key": "k{turn}"}}'}
        call = {"index": 0, "id": f"call_{turn}", "type": "function", "function": function}
        message, finish = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
    if body.get("stream"):
        events = event(message) + event({}, finish, usage=USAGE) + b"data: [DONE]\n\n"
        return web.Response(body=events, content_type="text/event-stream")
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    return web.json_response(HEAD | {"object": "chat.completion", "choices": choices, "usage": USAGE})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    web.run_app(app, sock=listener, backlog=4096, print=None, access_log=None)
