"""What a line of bash would run, from a real parse of it."""

from __future__ import annotations

import functools
import os
import re
import shlex
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tree_sitter

MAX_LENGTH = 100_000

_PLAIN = {"program", "list", "pipeline", "command", "command_name", "redirected_statement", "comment"}
_LITERAL = {"word", "number", "raw_string", "string", "string_content", "concatenation"}
_HARMLESS_REDIRECT = re.compile(r"[12]?>&[12]|[12&]?> ?/dev/null")
_WRAPPERS = (
    "sudo doas env nice nohup time timeout command builtin exec xargs find setsid stdbuf busybox watch ionice coproc"
)
_SHELLS = "sh bash dash zsh ksh eval source . su trap alias"


@dataclass
class Script:
    commands: list[str] = field(default_factory=list)
    """Each command as its words, unquoted."""
    suspects: list[str] = field(default_factory=list)
    """The same without the program's folder, and whatever a wrapper such as sudo or `sh -c` might run."""
    plain: bool = True
    """Only literal commands, joined by pipes and lists. No substitution, variable or redirection."""
    opaque: bool = False
    """It may run a program that cannot be read off it."""
    vague: set[str] = field(default_factory=set)
    """Programs whose arguments are known only once the shell has expanded them."""


@functools.cache
def _language() -> tree_sitter.Language:
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Language(tree_sitter_bash.language())


def parse(line: str, depth: int = 0) -> Script:
    import tree_sitter

    if len(line) > MAX_LENGTH or depth > 4:
        return Script(plain=False, opaque=True)
    top, script = tree_sitter.Parser(_language()).parse(line.encode(errors="replace")).root_node, Script()
    # The parser and bash disagree about where words end around these.
    script.opaque = top.has_error or bool(re.search(r"\\\s|[^\S \t\n]|\n\\|[\x00-\x08]", line))
    stack = [top]
    while stack:
        node = stack.pop()
        if node.type == "file_redirect" and _HARMLESS_REDIRECT.fullmatch(_text(node)):
            continue
        script.opaque |= node.type == "file_redirect" and len(node.children_by_field_name("destination")) > 1
        if node.type == "command":
            _add(script, node, depth)
        hidden = node.type in ("word", "string_content", "heredoc_body") and re.search(r"`|\$[({]", _text(node))
        script.opaque |= bool(hidden) and not node.named_children
        script.plain &= node.type in _PLAIN | _LITERAL
        stack += reversed(node.named_children)
    script.plain &= not script.opaque and bool(script.commands)
    return script


def _text(node: tree_sitter.Node) -> str:
    return (node.text or b"").decode()


def _add(script: Script, command: tree_sitter.Node, depth: int) -> None:
    parts = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    words = [_unquoted(_text(part)) for part in parts]
    if not words:
        return
    script.commands.append(" ".join(words))
    wrapped = os.path.basename(words[0]) in _WRAPPERS.split()
    for at in range(min(len(words), 40) if wrapped else 1):
        program, rest = os.path.basename(words[at]), words[at + 1 :]
        script.suspects.append(" ".join([program, *rest]))
        script.opaque |= bool(re.search(r"[$`]" if at else r"[$`*?\[{]", words[at]))
        if any(re.search(r"[$`{*?\[]", _text(part)) and part.type != "raw_string" for part in parts[at + 1 :]):
            script.vague.add(program)
        if program in _SHELLS.split() and (not at or program != "."):
            script.opaque = True
            for code in {*rest, " ".join(rest)}:
                script.suspects += parse(code, depth + 1).suspects
            return


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:
        return word
