"""An agent works until criteria that code can check are met.

crewgraph run examples/goal.py "A slogan for a bicycle shop" --model MODEL
"""

from crewgraph import Agent, Loop, Verdict

CRITERIA = {
    "use at most eight words": lambda text: len(text.split()) <= 8,
    "use no exclamation mark": lambda text: "!" not in text,
}


def criteria_met(output: str) -> Verdict:
    unmet = [name for name, holds in CRITERIA.items() if not holds(output)]
    return Verdict(not unmet, f"You must {' and '.join(unmet)}.")


goal = Loop(Agent("copywriter", instructions="Give one slogan, and nothing else."), until=criteria_met, max_rounds=5)
