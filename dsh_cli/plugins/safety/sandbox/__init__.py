"""Restricting the files and network that commands can access."""
