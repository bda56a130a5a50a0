"""Byte-exact reading, editing and diffing of text files."""
