"""Environment variables inside settings."""

from __future__ import annotations

import os
import re

from crewgraph.errors import UsageError


def expanded(text: str) -> str:
    """The text with each `${NAME}` filled in."""

    def value(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise UsageError(f"the environment variable {match[1]} is not set.")
        return os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", value, text)
