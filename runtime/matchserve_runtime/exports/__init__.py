"""Runs a user's own extractor or matcher as it was exported."""
