"""Reading `.git` metadata without running git."""
