"""Rates 2,000 comments, of which some cannot be read. Those fail alone, and the report lists them.

crewgraph run examples/many_reviews.py --run-id comments

A script stands in for the model, so this is free. Give the agent a real model to use it for real.
"""

from typing import Literal

from crewgraph import Agent, Budget, Crew, Failure, Task
from crewgraph.testing import ScriptedModel


def comments() -> list[dict]:
    texts = ["Works well.", "Broke in a week."]
    return [{"id": n, "text": texts[n % 2] if n % 250 else "\ufffd\ufffd"} for n in range(2000)]


def stand_in(messages: list[dict]) -> str:
    comment = messages[1]["content"]
    return "good" if "well" in comment else "bad" if "Broke" in comment else "I cannot read that."


def report(ratings: list[str | Failure]) -> dict:
    failed = [rating.path for rating in ratings if isinstance(rating, Failure)]
    return {"good": ratings.count("good"), "bad": ratings.count("bad"), "failed": failed}


rater = Agent("rater", ScriptedModel(stand_in), output=Literal["good", "bad"])

crew = Crew(
    "ratings",
    [
        Task("comments", comments),
        Task("ratings", rater, "Rate this comment: {item.text}", each="comments", key="id", on_error="collect"),
        Task("report", report),
    ],
    concurrency=32,
    budget=Budget(usd=5),
)
