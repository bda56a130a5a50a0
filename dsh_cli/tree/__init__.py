"""The session tree: `dsh.tree` and the plugin that implements it.

A branch is a session that was forked from another session; it is not a git branch. Consolidation summarizes one session
as its session memory. Integration compares the session memories of a session's branches. It produces a synthesis (an
overall summary for that session) and insights (advice for individual branches). See docs/tree.md.
"""
