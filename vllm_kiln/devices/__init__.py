"""Device files: their keys, and how they are found and combined."""
