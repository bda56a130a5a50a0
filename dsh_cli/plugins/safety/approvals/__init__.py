"""Deciding which tool calls need user approval."""
