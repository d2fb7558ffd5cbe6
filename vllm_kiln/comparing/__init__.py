"""Serve two images side by side, and say whether the new one is worse. Start at `compare.py`."""
