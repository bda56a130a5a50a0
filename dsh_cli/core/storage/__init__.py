"""Encoding records, and storing session logs in files or in a user-supplied backend."""
