"""Ready-made specialists. A project adds or replaces some in its own roles.yaml, or in YAML files under roles/."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crewgraph.checkpoints.sidecar import TextIndex
from crewgraph.errors import UsageError, nearest, suggest
from crewgraph.models import Model
from crewgraph.nodes.agent import Agent


@dataclass(frozen=True)
class Role:
    name: str
    description: str
    instructions: str


def roles(query: str = "", *, folder: str | os.PathLike[str] = ".") -> list[Role]:
    """All roles, or those that match a query, best first."""
    from crewgraph.formats.yaml_file import YamlFile

    found: dict[str, Role] = {}
    own = [*sorted(Path(folder).glob("roles.y*ml")), *sorted(Path(folder).glob("roles/*.y*ml"))]
    for path in [Path(__file__).with_name("roles.yaml"), *own]:
        file = YamlFile(path)
        for name, given in file.data.items() if isinstance(file.data, dict) else [(path.name, None)]:
            given = given if isinstance(given, dict) else {}
            if given.keys() - {"description", "instructions"} or not isinstance(given.get("instructions"), str):
                raise UsageError(f"{file.where([name])}: a role is a name with instructions and a description.")
            found[name] = Role(name, str(given.get("description") or ""), given["instructions"].strip())
    every = list(found.values())
    if not query:
        return every
    index = TextIndex(f"{f'{it.name} {it.description} ' * 3}{it.instructions}" for it in every)
    close = nearest(query, found)
    return list(dict.fromkeys([*([found[close]] if close else []), *(every[at] for at in index.search(query, 5))]))


def role(
    role: str,
    model: Model | str | None = None,
    *,
    name: str | None = None,
    instructions: str = "",
    folder: str | os.PathLike[str] = ".",
    **options: Any,
) -> Agent:
    """An agent in a role. `instructions` are added to the role's, and `options` are those of an `Agent`."""
    known = {each.name.casefold(): each for each in roles(folder=folder)}
    if (chosen := known.get(role.casefold())) is None:
        raise UsageError(f"there is no role {role!r}.{suggest(role, known) or ' The roles are ' + ', '.join(known)}")
    whole = f"{chosen.instructions}\n\n{instructions}".strip()
    options.setdefault("description", chosen.description)
    return Agent(name or chosen.name, model, instructions=whole, **options)
