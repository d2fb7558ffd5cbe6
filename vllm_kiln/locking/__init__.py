"""Locks: every file that a build adds, by name, version and hash."""
