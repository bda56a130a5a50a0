"""Locations of files in the repository that tests use."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = REPOSITORY_ROOT / "tests/data"
EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "examples"
MCP_SERVER_SCRIPT = REPOSITORY_ROOT / "tests/support/mcp_server.py"
