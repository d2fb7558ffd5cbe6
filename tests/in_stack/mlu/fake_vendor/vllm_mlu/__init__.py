"""A stand-in for Cambricon's package, with the defects of its own engine-argument patch."""
