"""Subagents: child sessions that run a task for a parent agent."""
