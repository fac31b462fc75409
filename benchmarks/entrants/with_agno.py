"""agno, saving nothing."""

import work
from agno.agent import Agent
from agno.models.openai import OpenAIChat


def asker():
    agent = Agent(model=OpenAIChat(id="mock"), tools=[work.lookup], telemetry=False)

    async def ask():
        return (await agent.arun("go")).content

    return ask


work.main(globals())
