"""Detecting and masking secrets."""
