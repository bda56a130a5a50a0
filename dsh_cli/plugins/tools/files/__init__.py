"""The read, write and edit tools."""
