"""The `dsh acp` front end, which serves editors over the Agent Client Protocol (ACP)."""
