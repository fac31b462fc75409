"""Takes known credentials out of error messages, which libraries and providers are apt to quote them in."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

_NAMED = re.compile(
    r"(?i:key|token|secret|password|passwd|passphrase|credential|auth|authorization|cookie|dsn)[sS]?(?![a-z])"
)
_LOOKED_AT = 300
"""Parts of `deps`, nearest first. It may hold anything, such as a large table."""


def without_secrets(text: str, known: Iterable[str | None] = ()) -> str:
    """Also hides the environment's keys, and of `Bearer abc` the second word where it stands alone."""
    ending = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")
    own = (value for name, value in os.environ.items() if name.endswith(ending) and len(value) > 7)
    whole = {value.strip() for value in (*known, *own) if value}
    bare = {re.sub(r"(?i)^(bearer|basic|token) +", "", value) for value in whole}
    for secret in sorted((it for it in whole | bare if len(it) > 3), key=len, reverse=True):
        for form in (secret, repr(secret)[1:-1], quote(secret, errors="replace"), quote_plus(secret, errors="replace")):
            text = text.replace(form, "[key]")
    return text


def secrets_in(deps: Any) -> list[str]:
    """The texts that are under a name such as `token` or `api_key`, or `deps` itself if it is a text."""
    parts = [(deps, isinstance(deps, str))]
    for part, named in parts:
        if type(part) is not str and len(parts) < _LOOKED_AT:
            with contextlib.suppress(Exception):  # it has no members, or is a proxy that refuses to say
                members = itertools.islice(_members(part), _LOOKED_AT // 3)
                parts += [(member, named or bool(_NAMED.search(str(name)))) for name, member in members]
    return [part for part, named in parts if named and type(part) is str and len(part) > 7]


def _members(part: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(part, list | tuple):
        return zip(getattr(part, "_fields", itertools.repeat("")), part, strict=False)
    if not (isinstance(part, Mapping) or type(part).__dictoffset__):
        return ((name, getattr(part, name, None)) for name in type(part).__slots__)
    members: Mapping[Any, Any] = part if isinstance(part, Mapping) else vars(part)
    return members.items()
