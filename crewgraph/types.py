"""The types that public calls give or take, for annotations."""

from crewgraph.engine.history import Pending
from crewgraph.engine.middleware import Next
from crewgraph.engine.run import Outlook
from crewgraph.engine.runs import StoredRun
from crewgraph.engine.sources import Source
from crewgraph.engine.usage import Usage
from crewgraph.nodes.tool import Tool

__all__ = ["Next", "Outlook", "Pending", "Source", "StoredRun", "Tool", "Usage"]
