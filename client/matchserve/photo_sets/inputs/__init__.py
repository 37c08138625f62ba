"""Reads what the user gives: a folder of photos, a video, a list of pairs."""
