"""Workflows: scripts that start and coordinate subagents."""
