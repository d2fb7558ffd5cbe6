"""The vulnerability gate: run a scanner on an SBOM, and judge what it finds."""
