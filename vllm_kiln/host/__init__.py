"""The machine that containers run on: what it has, whether a device fits it, and how to wire the two."""
