"""Plugin loading, the plugin `Context` and service resolution."""
