"""Plugins that add to the model's context, measure it, and keep it within the context window."""
