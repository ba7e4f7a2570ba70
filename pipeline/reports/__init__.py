"""The results of a run, and their output as terminal text, JSON, JUnit XML, Markdown and HTML."""
