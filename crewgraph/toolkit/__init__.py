"""Tools for real work: files, a shell, the web, SQL, git and MCP. Each function gives a list for `tools=`."""

from crewgraph.toolkit.commands import shell
from crewgraph.toolkit.databases import sql
from crewgraph.toolkit.extras import ask_user, todo, tools_in
from crewgraph.toolkit.fetching import web
from crewgraph.toolkit.mcp_client import MCP
from crewgraph.toolkit.repository import git
from crewgraph.toolkit.workspace import files

__all__ = ["MCP", "ask_user", "files", "git", "shell", "sql", "todo", "tools_in", "web"]
