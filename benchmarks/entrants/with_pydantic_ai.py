"""pydantic-ai, saving nothing."""

import work
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel


def asker():
    agent = Agent(OpenAIChatModel("mock"), tools=[work.lookup])

    async def ask():
        return (await agent.run("go")).output

    return ask


work.main(globals())
