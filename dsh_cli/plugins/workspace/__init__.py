"""Undo, `/diff` and git worktrees."""
