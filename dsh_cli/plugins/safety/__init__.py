"""Secret masking, approvals, the sandbox, shell hooks and the write gate."""
