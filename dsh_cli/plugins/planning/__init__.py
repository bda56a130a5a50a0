"""Strategies, plan mode and acceptance checks."""
