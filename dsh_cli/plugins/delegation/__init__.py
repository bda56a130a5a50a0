"""Subagents and workflows."""
