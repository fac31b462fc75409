"""What tokens cost, and what litellm's table knows of a model. The table is read without importing litellm."""

from __future__ import annotations

import functools
import importlib.util
import json
import math
import mmap
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from crewgraph.engine.usage import Usage
from crewgraph.errors import UsageError


@dataclass(frozen=True)
class Price:
    """US dollars per million tokens. A class of token without a price of its own costs as input or output."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    reasoning: float | None = None
    tiers: tuple[tuple[int, Price], ...] = ()
    """Other prices, each for requests with more than so many input tokens, in rising order."""

    def __post_init__(self) -> None:
        for rate in (self.input, self.output, self.cache_read or 0, self.cache_write or 0, self.reasoning or 0):
            if not (isinstance(rate, int | float) and 0 <= rate < math.inf):
                raise UsageError(f"a Price is in dollars per million tokens, zero or more, but got {rate!r}.")

    def of(self, usage: Usage) -> float:
        """The cost of one call. Each token is in exactly one class."""
        price = next((tier for above, tier in reversed(self.tiers) if usage.input_tokens > above), self)
        usd = usage.input_tokens * price.input + usage.output_tokens * price.output
        for tokens, own, usual in (
            (usage.cache_read_tokens, price.cache_read, price.input),
            (usage.cache_write_tokens, price.cache_write, price.input),
            (usage.reasoning_tokens, price.reasoning, price.output),
        ):
            if own is not None:
                usd += tokens * (own - usual)
        return usd / 1e6

    def dearest(self, input_tokens: int) -> tuple[float, float]:
        """The most that an input token and an output token can cost in a request of up to this size."""
        prices = [self, *(tier for above, tier in self.tiers if input_tokens > above)]
        return (
            max(max(price.input, price.cache_read or 0, price.cache_write or 0) for price in prices) / 1e6,
            max(max(price.output, price.reasoning or 0) for price in prices) / 1e6,
        )


_RATES = (
    "input_cost_per_token",
    "output_cost_per_token",
    "cache_read_input_token_cost",
    "cache_creation_input_token_cost",
    "output_cost_per_reasoning_token",
)


def listed_price(entry: dict[str, Any]) -> Price | None:
    def rates(suffix: str) -> list[Any]:
        found = (entry.get(name + suffix, entry.get(name)) for name in _RATES)
        return [None if rate is None else round(rate * 1e6, 9) for rate in found]

    if None in rates("")[:2]:
        return None
    steps = {
        int(match[1]) for key in entry if (match := re.fullmatch(r"input_cost_per_token_above_(\d+)k_tokens", key))
    }
    tiers = tuple((step * 1000, Price(*rates(f"_above_{step}k_tokens"))) for step in sorted(steps))
    return replace(Price(*rates("")), tiers=tiers)


def table_path() -> Path:
    spec = importlib.util.find_spec("litellm")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).with_name("model_prices_and_context_window_backup.json")


@functools.lru_cache(maxsize=256)
def listing(name: str) -> dict[str, Any]:
    """The table's entry for a model, with or without its provider's prefix. Empty if there is none."""
    provider, _, bare = name.partition("/")
    if entry := _entry(name):
        return entry
    entry = _entry(bare) if bare else {}
    return entry if entry.get("litellm_provider", "").startswith(provider) else {}


def _entry(name: str) -> dict[str, Any]:
    """Parses just the one entry: the whole table takes thirty times as long."""
    key = b"\n    %b: " % json.dumps(name).encode()
    with table_path().open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as table:
        if (start := table.rfind(key)) < 0:
            return {}
        entry: dict[str, Any] = json.loads(table[start + len(key) : table.find(b"\n    }", start)] + b"}")
        return entry
