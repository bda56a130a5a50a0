"""Slash commands and hot reload."""
