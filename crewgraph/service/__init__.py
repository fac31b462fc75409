"""Nodes as a service: HTTP, a web page, MCP, schedules, triggers, notifications and workers."""
