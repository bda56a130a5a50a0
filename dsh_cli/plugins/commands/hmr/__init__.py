"""Hot reload of plugins and configuration."""
