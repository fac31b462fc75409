"""Nodes as a service: HTTP, a web page, MCP, schedules, triggers, notifications and workers."""

from crewgraph.service.core import Service
from crewgraph.service.mcp_serving import mcp_server
from crewgraph.service.schedules import Schedule
from crewgraph.service.webhooks import Webhook

__all__ = ["Schedule", "Service", "Webhook", "mcp_server"]
