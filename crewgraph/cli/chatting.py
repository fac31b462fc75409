"""The commands that hold a conversation: chat and code."""

from __future__ import annotations

import argparse
import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from crewgraph import Agent, Model, Node
from crewgraph.cli.conversation import Conversation
from crewgraph.cli.running import load_quietly
from crewgraph.errors import UsageError
from crewgraph.policy import Permissions
from crewgraph.specs.coding import Project
from crewgraph.toolkit import MCP


def chat(args: argparse.Namespace) -> int:
    servers, model = _servers(args.mcp), _model(args)
    node = load_quietly(args.target) if args.target else Agent("assistant")
    if isinstance(node, Agent):
        node = node.variant(model=node.model or model, toolsets=(*node.toolsets, *servers))
    elif (
        servers or args.base_url or (node.kind not in ("crew", "supervisor") and (args.plan or args.allow or args.deny))
    ):
        raise UsageError(f"--mcp, --base-url and permissions need an agent, and {args.target} is a {node.kind}.")

    def build(permissions: Permissions) -> Node:
        return node.variant(middleware=(permissions, *node.middleware))

    return _talk(args, build, servers, "default")


def code(args: argparse.Namespace) -> int:
    project, servers, model = Project(Path.cwd()), _servers(args.mcp), _model(args)

    def build(permissions: Permissions) -> Node:
        return project.agent(model, servers, [permissions], test=args.test, sandbox=args.sandbox)

    return _talk(args, build, servers, "accept_edits" if args.accept_edits else "ask", project)


def _talk(
    args: argparse.Namespace,
    build: Callable[[Permissions], Node],
    servers: list[MCP],
    mode: str,
    project: Project | None = None,
) -> int:
    # Not the project's own store: a checkout could bring one with approvals already in it.
    store = args.store or os.environ.get("CREWGRAPH_STORE") or "~/.crewgraph/chat.db"
    return asyncio.run(Conversation(args, build, store, mode, project).hold(servers))


def _model(args: argparse.Namespace) -> Model | None:
    name = args.model or os.environ.get("CREWGRAPH_MODEL")
    return Model(name, base_url=args.base_url) if name else None


def _servers(given: list[str]) -> list[MCP]:
    servers: list[MCP] = []
    for number, text in enumerate(given, 1):
        name = "mcp" if len(given) == 1 else f"mcp{number}"
        if text.startswith(("http://", "https://")):
            servers.append(MCP(name, url=text, approval=True))
        elif text.endswith(".json") and " " not in text:
            servers += [server.variant(approval=True) for server in MCP.from_file(text)]
        else:
            servers.append(MCP(text, approval=True) if text.isidentifier() else MCP(name, text, approval=True))
    return servers
