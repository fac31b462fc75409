"""Definitions are immutable, so that any number of runs can share them."""

from __future__ import annotations

from typing import TYPE_CHECKING


class Frozen:
    """Each attribute can be set once."""

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            if name in self.__dict__:
                raise AttributeError(f"a {type(self).__name__} cannot be changed. Define a new one with that {name}.")
            self.__dict__[name] = value
