"""A terminal coding agent. The public Python API is `dsh_cli.api`, which this package does not import itself."""
