"""`Evidence`: what was shown about an image, and the rules for which record counts."""
