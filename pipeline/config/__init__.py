"""From YAML or a command line to chains and checks. Nothing here does any of their work."""
