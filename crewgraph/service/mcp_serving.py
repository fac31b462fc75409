"""Nodes as the tools of an MCP server. Each call is a durable run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from crewgraph.engine.launch import command
from crewgraph.engine.node import Node
from crewgraph.engine.values import as_text
from crewgraph.errors import CrewgraphError, UsageError, needs_extra
from crewgraph.nodes.tool import Tool

if TYPE_CHECKING:
    from mcp.server.lowlevel import Server


def mcp_server(nodes: Sequence[Node], **options: Any) -> Server[Any]:
    """The SDK's server object, to run on any of its transports. `options` are those of `run`."""
    with needs_extra("serving MCP", "mcp"):
        from mcp import types
        from mcp.server.lowlevel import Server

    def reply(text: str, *, failed: bool) -> types.CallToolResult:
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=failed)

    named = {re.sub(r"[^\w.-]", "_", node.name): node for node in nodes}
    if len(named) < len(nodes):
        raise UsageError("two of the nodes have the same name. Rename one.")

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[types.Tool(name=name, **_listed(node)) for name, node in named.items()])

    async def call_tool(_: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        if call.name not in named:
            return reply(f"there is no tool {call.name!r}. The tools are {', '.join(named)}.", failed=True)
        try:
            result = await named[call.name].arun(call.arguments or None, **options)
        except CrewgraphError as error:
            return reply(str(error), failed=True)
        if result.status == "completed":
            return reply(as_text(result.to_dict()["output"]), failed=False)
        waits = " ".join(pending.question for pending in result.pending)  # only a person may answer, not the caller
        how = command("resume", result.run_id, options.get("store")) or f"resume run {result.run_id}"
        return reply(f"It is {result.status}. {waits} A person can go on with: {how}", failed=True)

    return Server("crewgraph", on_list_tools=list_tools, on_call_tool=call_tool)


def _listed(node: Node) -> dict[str, Any]:
    about = {"description": node.description or f"Runs the {node}."}
    if isinstance(node, Tool):
        hints = {"read_only_hint": node.read_only, "idempotent_hint": not node.unsafe}
        return about | {"input_schema": node.parameters, "annotations": hints}
    properties: dict[str, Any] = {key: {} for key in node.inputs}
    properties |= {"input": {"type": "string"}} if node.takes_prompt else {}
    required = [key for key in properties if node.inputs.get(key, True)]
    return about | {"input_schema": {"type": "object", "properties": properties, "required": required}}
