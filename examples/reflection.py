"""A writer revises until a critic is satisfied.

crewgraph run examples/reflection.py "A notice that the office is closed on Friday" --model MODEL
"""

from crewgraph import Agent, Loop

writer = Agent("writer", instructions="Write what is asked. If there is a previous draft, apply the feedback to it.")
critic = Agent("critic", instructions="Accept the output if it is clear and complete. If not, say what to change.")

reflection = Loop(writer, until=critic, max_rounds=4)
