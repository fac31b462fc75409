"""Middleware that decides what agents may do and say: permissions, guardrails, lockdown and an audit log."""

from crewgraph.policy import checks
from crewgraph.policy.audit import AuditLog
from crewgraph.policy.guard import Guard
from crewgraph.policy.lockdown import Lockdown
from crewgraph.policy.permissions import Permissions

__all__ = ["AuditLog", "Guard", "Lockdown", "Permissions", "checks"]
