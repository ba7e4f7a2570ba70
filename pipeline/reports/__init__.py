"""A report as JUnit XML, as Markdown and as a web page."""
