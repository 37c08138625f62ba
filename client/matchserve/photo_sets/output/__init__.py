"""The folder that a run writes to: its files, its store of results, and what may be overwritten there."""
