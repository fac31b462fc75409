"""Two sides argue at once, answer each other for a second round, and a judge decides.

crewgraph run examples/debate.py "Cities should make buses free" --model MODEL
"""

from crewgraph import Agent, Crew, Loop, Task

debater = Agent("debater", instructions="Argue in three sentences. Answer the other side's last points, if any.")

exchange = Crew(
    "exchange",
    [
        Task("pro", debater, "Argue for: {motion}\n\n{previous.con?}"),
        Task("con", debater, "Argue against: {motion}\n\n{previous.pro?}"),
    ],
)

debate = Crew(
    "debate",
    [
        Task("arguments", Loop(exchange, until=lambda round: round == 2, max_rounds=2)),
        Task("ruling", Agent("judge"), "Who argued better on {motion}, and why?\n\n{arguments}"),
    ],
)
