"""Checks data against a JSON Schema."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def validator_for(schema: Mapping[str, Any]) -> Any:
    """Its empty registry keeps it from fetching a `$ref` that names a URL."""
    import jsonschema
    import referencing

    return jsonschema.validators.validator_for(schema)(dict(schema), registry=referencing.Registry())
