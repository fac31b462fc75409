"""A lead that hands work to specialists, each of which has only the tools that it needs.

crewgraph run examples/orchestrator.py "Order 1042 came broken. Can I have my money back?" --model MODEL
"""

from crewgraph import Agent, Budget, Delegation, tool

ORDERS = {"1042": {"item": "kettle", "usd": 60, "status": "delivered"}}


@tool(read_only=True)
def find_order(number: str) -> dict:
    """Look an order up."""
    return ORDERS[number]


@tool(approval=lambda usd: usd > 50)
def refund(number: str, usd: float) -> str:
    """Pay a customer back."""
    return f"refunded ${usd:.2f} on order {number}"


orders = Agent("orders", description="Looks orders up.", tools=[find_order])
billing = Agent("billing", description="Makes refunds, given an order's number and price.", tools=[refund])

lead = Agent(
    "lead",
    instructions="Resolve the customer's problem through your specialists. Check an order before any refund.",
    delegates=[orders, billing],
    delegation=Delegation(max_calls=6),
    budget=Budget(tokens=100_000),
)
