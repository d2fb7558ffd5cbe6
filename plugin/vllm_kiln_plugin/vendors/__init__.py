"""The built-in runtime patches: one set per module. Helper modules start with an underscore."""
