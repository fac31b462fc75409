"""Research, two analyses at once, and a brief. A name in braces is a task's output or an input."""

from crewgraph import Budget, Crew, Task
from crewgraph.specs import role

analyst = role("analyst")

crew = Crew(
    "brief",
    [
        Task("facts", role("researcher"), "Collect the key facts about {topic}."),
        Task("risks", analyst, "List the risks in: {facts}"),
        Task("upside", analyst, "List the upside in: {facts}"),
        Task("brief", role("writer"), "Write a one-page brief that weighs {risks} against {upside}."),
    ],
    budget=Budget(tokens=200_000),
)
