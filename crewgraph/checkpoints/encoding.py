"""Values as JSON bytes.

orjson writes nearly everything. What it would lose or refuse (NaN, infinities, integers past 64 bits, lone
surrogates) is written by the standard library behind a `~`, so no shape of data is ever read as a tag.
"""

from __future__ import annotations

import dataclasses
import datetime
import enum
import json
from collections import deque
from collections.abc import Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

import orjson

from crewgraph.errors import InvalidValue

MAX_BYTES = 64 * 1024 * 1024
MAX_DEPTH = 254  # orjson's own limit
MAX_INT_BITS = 14_000  # within Python's limit of 4,300 digits for reading an integer
EXTENDED = b"~"


def dumps(value: Any, where: str = "value", *, lossy: bool = False) -> bytes:
    """Encode a value, or raise an error that names the field. `lossy` admits bytes, for digests."""
    try:
        data = orjson.dumps(value, option=orjson.OPT_PASSTHROUGH_DATACLASS)
        # orjson writes NaN as null, so a null has to be proved to be None.
        if b"null" in data and value is not None and orjson.loads(data) != value:
            raise TypeError
    except TypeError:
        data = _exactly(plain(value, where, lossy=lossy))
    if len(data) > MAX_BYTES:
        raise InvalidValue(
            f"{where} is {len(data) >> 20} MB, and the limit for one value is {MAX_BYTES >> 20} MB. "
            "Write it to a file and pass its path."
        )
    return b"%b" % data if len(data) < 8192 else data  # orjson's result keeps its whole first buffer


def loads(data: bytes) -> Any:
    return json.loads(data[1:]) if data.startswith(EXTENDED) else orjson.loads(data)


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON that any reader takes. It has no NaN or infinity, so those are written as text."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=str), indent=indent)


def _exactly(tree: Any) -> bytes:
    try:
        data = orjson.dumps(tree)
        if orjson.loads(data) == tree:
            return data
    except TypeError:
        pass
    return EXTENDED + json.dumps(tree, separators=(",", ":")).encode()


def plain(value: Any, where: str = "value", depth: int = 0, *, lossy: bool = False) -> Any:
    """The value as dicts, lists and scalars."""
    if depth > MAX_DEPTH:
        raise InvalidValue(f"{where[:80]}... contains itself or is nested over {MAX_DEPTH} deep. Flatten it.")
    match value:
        case enum.Enum():
            return plain(value.value, where, depth + 1, lossy=lossy)
        case int() if value.bit_length() > MAX_INT_BITS:
            raise InvalidValue(f"{where} is an integer of over {MAX_INT_BITS} bits. Pass it as text.")
        case None | str() | int() | float():
            return value
        case list() | tuple() | deque() | range():
            return [plain(item, f"{where}[{at}]", depth + 1, lossy=lossy) for at, item in enumerate(value)]
        case set() | frozenset():
            return sorted(plain(list(value), where, depth, lossy=lossy), key=repr)
        case Mapping():
            result = {_key(key, where): plain(v, f"{where}.{key}", depth + 1, lossy=lossy) for key, v in value.items()}
            if len(result) < len(value):
                raise InvalidValue(f"{where} has keys that become the same text in JSON. Use text keys.")
            return result
        case datetime.date() | datetime.time():
            return value.isoformat()
        case Decimal() | UUID() | PurePath():
            return str(value)
        case bytes() if lossy:
            return value.hex()
    if (members := fields_of(value)) is not None:
        return plain(members, where, depth, lossy=lossy)
    way_out = "Annotate it as bytes" if isinstance(value, bytes) else "Convert it to plain data or a pydantic model"
    raise InvalidValue(f"{where} is a {type(value).__name__}, which cannot be stored as JSON. {way_out}.")


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or pydantic model."""
    if isinstance(value, type):
        return None
    if hasattr(value, "__pydantic_fields_set__"):
        dumped = value.model_dump(round_trip=True, by_alias=False, warnings=False)
        return dumped if isinstance(dumped, dict) else {"root": dumped}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _key(key: Any, where: str) -> str:
    key = plain(key, f"a key of {where}")
    if isinstance(key, list | dict):
        raise InvalidValue(f"{where} has the key {key!r}, which cannot be stored as JSON. Use text keys.")
    return key if isinstance(key, str) else json.dumps(key)
