"""What a CI service needs from us: which images to build, and where."""
