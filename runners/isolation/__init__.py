"""Run a backend in a separate process, so that a crash or a hang does not take the caller with it."""
