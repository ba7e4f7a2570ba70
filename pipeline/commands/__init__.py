"""The CLI commands, one per module. Each defers its imports until it runs, which keeps `--help` fast."""
