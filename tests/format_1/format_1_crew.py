"""The crew whose runs are in runs.db. Neither file may change: together they stand for data that users have."""

import os

from crewgraph import Agent, Budget, Crew, Task, tool
from crewgraph.testing import Call, ScriptedModel


@tool(read_only=True)
def look(topic: str) -> str:
    """Look a topic up."""
    return topic * 100


@tool(approval=True)
def send(draft: str) -> str:
    if os.environ.get("DIE"):
        os._exit(9)
    with open("outbox", "a") as outbox:
        print(draft, file=outbox)
    return f"sent: {draft}"


writer = Agent(
    "writer", ScriptedModel(lambda said: "a draft" if said[1:] else Call("look", topic="bees")), tools=[look]
)
tasks = [Task("draft", writer, "Write about {topic}."), Task("sent", send), Task("odd", lambda: [2**70, "\ud800"])]
crew = Crew("letter", tasks, mode="sequential", budget=Budget(usd=1))
