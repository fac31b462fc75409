"""Putting nodes together: tasks, crews, their modes, and supervisors."""
