"""Parsing and classifying shell commands."""
