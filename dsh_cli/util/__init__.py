"""Helpers with no dependency on the rest of dsh: text, threads, paths, atomic writes and file locks."""
