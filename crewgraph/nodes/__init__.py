"""The nodes that do work: functions, tools, agents and loops."""
