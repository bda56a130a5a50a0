"""Code that front ends share: CLI options, exit codes, signals and plain-text formatting."""
