"""Durable multi-agent crews: a validated graph that resumes after a crash and keeps to its budget."""

from crewgraph.crews.crew import Crew, batch
from crewgraph.crews.estimate import estimate
from crewgraph.crews.supervisor import Supervisor
from crewgraph.crews.task import Task
from crewgraph.engine.context import Context
from crewgraph.engine.events import Event
from crewgraph.engine.middleware import Middleware
from crewgraph.engine.node import Node
from crewgraph.engine.result import Result
from crewgraph.engine.runs import Runs
from crewgraph.engine.sessions import Session
from crewgraph.engine.usage import Budget
from crewgraph.engine.values import Attachment, Failure
from crewgraph.models import Model, Price
from crewgraph.nodes.agent import Agent
from crewgraph.nodes.delegation import Delegation
from crewgraph.nodes.function import node
from crewgraph.nodes.loop import Loop, Verdict
from crewgraph.nodes.tool import tool

__all__ = [
    "Agent",
    "Attachment",
    "Budget",
    "Context",
    "Crew",
    "Delegation",
    "Event",
    "Failure",
    "Loop",
    "Middleware",
    "Model",
    "Node",
    "Price",
    "Result",
    "Runs",
    "Session",
    "Supervisor",
    "Task",
    "Verdict",
    "batch",
    "estimate",
    "node",
    "tool",
]
