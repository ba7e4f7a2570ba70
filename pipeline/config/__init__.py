"""Parsing YAML configs and command-line arguments into chains and checks. Nothing is run here."""
