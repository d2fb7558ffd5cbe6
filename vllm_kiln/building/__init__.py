"""`Image`: a plan, built on an engine."""
