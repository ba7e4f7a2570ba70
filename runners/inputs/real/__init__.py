"""The sources of real feeds: files of arrays, text and images."""
