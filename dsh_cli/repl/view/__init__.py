"""Renders a session's events as rows of styled text.

"Scrollback" rows are printed once and cannot change. "Live" rows are drawn below them again in every frame.
"""
