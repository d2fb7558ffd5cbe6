"""Applies unified diffs to installed packages, which it never imports.

During a build it runs alone, so it needs only the standard library and `packaging`.
"""
