"""Reads and writes other programs' features and matches: `matchserve.interop.hloc` and `matchserve.interop.colmap`."""
