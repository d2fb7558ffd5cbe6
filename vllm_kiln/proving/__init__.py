"""The audit and the smoke test, which turn an image into its evidence."""
