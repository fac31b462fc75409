"""Takes known credentials out of error messages, which libraries and providers are apt to quote them in."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus

_NAMED = re.compile(r"key|token|secret|passw|credential|auth(?!or$)|cookie|dsn", re.IGNORECASE)
_LOOKED_AT = 200
"""Members of each part of `deps`, which may hold anything."""


def without_secrets(text: str, known: Iterable[str | None] = ()) -> str:
    """Also hides the environment's keys. Of `Bearer abc`, it hides the last word."""
    ending = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")
    own = (value for name, value in os.environ.items() if name.endswith(ending) and len(value) > 7)
    words = {word for value in (*known, *own) if value for word in value.split()[-1:] if len(word) > 3}
    for word in sorted(words, key=len, reverse=True):
        for form in (word, quote(word, errors="replace"), quote_plus(word, errors="replace")):
            text = text.replace(form, "[key]")
    return text


def secrets_in(deps: Any, named: bool = False, depth: int = 0) -> Iterator[str]:
    """The texts that are under a name such as `token` or `api_key`, or `deps` itself if it is a text."""
    if isinstance(deps, str):
        yield from [deps] * ((named or not depth) and len(deps) > 7)
    elif depth < 4:
        members: Iterable[tuple[Any, Any]]
        if isinstance(deps, list | tuple):
            members = zip(getattr(deps, "_fields", itertools.repeat("")), deps, strict=False)
        elif isinstance(deps, dict | os._Environ):
            members = deps.items()
        else:
            slots = {name: getattr(deps, name, None) for name in getattr(deps, "__slots__", ())}
            members = (slots | dict(getattr(deps, "__dict__", ()))).items()
        for name, member in list(itertools.islice(members, _LOOKED_AT)):
            yield from secrets_in(member, named or bool(_NAMED.search(str(name))), depth + 1)
