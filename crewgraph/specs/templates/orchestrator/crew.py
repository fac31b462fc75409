"""A lead that decides which specialists to ask."""

from datetime import date

from crewgraph import Budget, tool
from crewgraph.specs import role


@tool(read_only=True)
def today() -> str:
    """Today's date."""
    return date.today().isoformat()


team = [role("researcher", tools=[today]), role("analyst"), role("writer")]
crew = role("orchestrator", delegates=team, budget=Budget(tokens=300_000))
