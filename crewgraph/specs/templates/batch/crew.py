"""One job for each item of a list. An item that fails leaves a Failure, and the rest go on."""

from crewgraph import Budget, Crew, Failure, Task
from crewgraph.specs import role


def table(questions: list[str], answers: list[str | Failure]) -> dict[str, str | Failure]:
    return dict(zip(questions, answers, strict=True))


crew = Crew(
    "survey",
    [
        Task("questions", role("planner"), "List five questions worth asking about {topic}.", output=list[str]),
        Task("answers", role("researcher"), "{item}", each="questions", retries=1, on_error="collect"),
        Task("table", table),
    ],
    concurrency=8,
    budget=Budget(tokens=300_000),
)
