"""The commands that keep running: serve, worker and mcp."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import sys

from crewgraph.cli.running import load_quietly


def mcp(args: argparse.Namespace) -> int:
    from crewgraph.service.mcp_server import mcp_server

    server = mcp_server([load_quietly(target) for target in args.targets], store=args.store)

    async def on_stdio() -> None:
        from mcp.server.stdio import stdio_server

        async with stdio_server() as (reading, writing):
            with contextlib.redirect_stdout(sys.stderr):
                await server.run(reading, writing, server.create_initialization_options())

    if args.port is None:
        asyncio.run(on_stdio())
    else:
        import uvicorn

        uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=args.port, log_level="warning")
    return 0
