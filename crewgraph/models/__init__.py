"""Talking to models: one message shape, one reply parser, three thin transports, prices and retries."""

from crewgraph.models.messages import Reply, Request
from crewgraph.models.model import Model
from crewgraph.models.prices import Price

__all__ = ["Model", "Price", "Reply", "Request"]
