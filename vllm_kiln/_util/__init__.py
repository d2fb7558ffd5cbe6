"""Files, processes, hashing and masking: what every other package may use."""
