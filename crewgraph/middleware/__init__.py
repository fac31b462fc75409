"""Ready-made middleware that shapes model calls: caching, routing, stop checks, tool search and reasoning styles."""

from crewgraph.engine.node import NodeCall
from crewgraph.middleware.cache import Cache
from crewgraph.middleware.routing import Router
from crewgraph.middleware.steering import Reasoning, StopCheck
from crewgraph.middleware.text_calls import TextToolCalls
from crewgraph.middleware.tool_search import ToolSearch
from crewgraph.models import Reply, Request
from crewgraph.nodes.compaction import Compaction
from crewgraph.nodes.tool import ToolCall

__all__ = [
    "Cache",
    "Compaction",
    "NodeCall",
    "Reasoning",
    "Reply",
    "Request",
    "Router",
    "StopCheck",
    "TextToolCalls",
    "ToolCall",
    "ToolSearch",
]
