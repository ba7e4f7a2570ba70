"""Pattern matching and rewriting: one matcher, three notations for patterns, and the driver that applies rules."""
