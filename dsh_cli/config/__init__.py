"""Configuration files, environment variables, persona files and trust records."""
