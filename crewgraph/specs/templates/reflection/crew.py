"""A writer revises until a reviewer is satisfied, and a person signs off."""

from crewgraph import Budget, Context, Crew, Loop, Task
from crewgraph.specs import role


async def signed(ctx: Context, draft: str) -> str:
    return draft if await ctx.ask(f"{draft}\n\nPublish this?", output=bool) else "Not published."


revising = Loop(role("writer"), until=role("reviewer"), max_rounds=4)
tasks = [Task("draft", revising, "Write 200 words about {topic}."), Task("signed", signed)]
crew = Crew("article", tasks, budget=Budget(tokens=200_000))
