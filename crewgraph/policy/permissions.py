"""Which tool calls may run, which need a person, and which never may."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from crewgraph.engine.context import Context
from crewgraph.engine.middleware import Middleware, Next
from crewgraph.errors import ToolError, UsageError, suggest
from crewgraph.nodes.access import bar
from crewgraph.nodes.compaction import read_result
from crewgraph.nodes.tool import Tool, ToolCall
from crewgraph.policy import shell_syntax
from crewgraph.policy.rules import Rule, touches

MODES = ("default", "ask", "accept_edits", "plan", "strict")


class Permissions(Middleware):
    """`deny` wins over `ask`, and `ask` over `allow`, at any level of delegation. `allow` waives a tool's approval.

    Args:
        mode: What happens to a call that no rule matches. `default`: the tool decides. `ask`: a person approves
            all but reads. `accept_edits`: the same, but files may be edited. `strict`: it is denied. `plan`
            denies all but reads, whatever the rules allow.
    """

    def __init__(
        self,
        allow: Iterable[str] = (),
        ask: Iterable[str] = (),
        deny: Iterable[str] = (),
        mode: Literal["default", "ask", "accept_edits", "plan", "strict"] = "default",
    ) -> None:
        if mode not in MODES:
            raise UsageError(f"mode={mode!r} is not one of {', '.join(MODES)}.{suggest(str(mode), MODES)}")
        self._mode = mode
        self._allow, self._ask, self._deny = (
            [Rule(text) for text in ([rules] if isinstance(rules, str) else rules)] for rules in (allow, ask, deny)
        )

    async def tool(self, ctx: Context, call: ToolCall, next: Next) -> Any:
        tool = call.tool
        if tool is read_result:  # it only shows more of what was already allowed
            return await next(call)
        if self._mode == "plan" and not tool.read_only:
            raise ToolError(f"{tool.name} was denied: plan mode allows only reading. Describe the change instead.")
        verdicts = {self._verdict(tool, family, subject) for family, subject in touches(call).items()}
        for verdict in verdicts - {"allow", "ask", None}:
            raise ToolError(f"{tool.name} was denied: {verdict}. Do not look for another way to do this.")
        bar(ctx, lambda family, subject: self._verdict(tool, family, subject) not in ("allow", None))
        approval = call.approval or "ask" in verdicts or (False if verdicts == {"allow"} else call.approval)
        return await next(call.replace(approval=approval))

    def _verdict(self, tool: Tool, family: str, subject: Any) -> str | None:
        """`allow`, `ask`, None to leave it to the tool, or the reason for a denial."""
        wanted = suspects = [] if subject is None else [str(subject)]
        unclear, vague = False, set[str]()
        if family == "Bash":
            script = shell_syntax.parse(wanted[0]) if wanted else shell_syntax.Script(plain=False, opaque=True)
            suspects = [*wanted, *script.commands, *script.suspects]
            wanted, unclear = script.commands if script.plain else [], script.opaque
            vague = script.vague

        def covering(rules: list[Rule], also: str = "") -> list[Rule]:
            return [
                rule
                for rule in rules
                if rule.covers(tool, family) or (also and rule.pattern and rule.covers(tool, also))
            ]

        def hit(rule: Rule) -> bool:
            return rule.pattern is None or any(rule.matches(tool, family, it, widely=True) for it in suspects)

        denying = covering(self._deny, "Read" if family == "Edit" else "")  # an edit's diff would show the file
        asking, allowing = covering(self._ask), covering(self._allow)
        for rule in filter(hit, denying):
            return f"the rule {rule.text} forbids it"
        allowed = any(rule.pattern is None for rule in allowing) or (
            wanted and all(any(rule.matches(tool, family, it, widely=False) for rule in allowing) for it in wanted)
        )
        if any(map(hit, asking)):
            return "ask"
        if not allowed and self._mode == "strict":
            return "no rule allows it"
        if any(unclear or (rule.pattern or "").split()[:1] in ([it] for it in vague) for rule in denying + asking):
            return "ask"
        if allowed or (self._mode == "accept_edits" and family == "Edit"):
            return "allow"
        return "ask" if self._mode in ("ask", "accept_edits") and not tool.read_only else None
