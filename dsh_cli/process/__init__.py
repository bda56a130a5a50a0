"""Spawning and reaping child processes."""
