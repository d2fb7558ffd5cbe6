"""The page that `--html` writes, for people who do not run the tool."""
