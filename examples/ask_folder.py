"""Answers a question about a folder of documents, and cites them.

crewgraph run examples/ask_folder.py --input folder=docs --input question="What happens when a budget runs out?" \\
    --model MODEL
"""

from crewgraph import Agent, Context, Crew, Task
from crewgraph.knowledge import Knowledge

documents = Knowledge()


async def index(ctx: Context, folder: str) -> str:
    """Only files that have changed are read again."""
    return str(await documents.aadd(folder, metadata={"folder": folder}, ctx=ctx))


async def passages(ctx: Context, folder: str, question: str) -> str:
    return await ctx.call(documents.tool(where={"folder": folder}), question)


reader = Agent("reader", instructions="Answer from the passages alone. Cite them as [1]. If they do not say, say so.")

crew = Crew(
    "ask",
    [
        Task("index", index),
        Task("passages", passages, needs=["index"]),
        Task("answer", reader, "{passages}\n\nQuestion: {question}"),
    ],
)
