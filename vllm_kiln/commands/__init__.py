"""What each command does, as plain functions that take a `Workspace`. To follow a build, start in `build.py`.

A command's module is imported only when that command runs, so that the tool starts quickly. For the same reason,
`build.py` imports the modules for `--push`, `--from` and `--offline` only when it is given that flag.
"""
