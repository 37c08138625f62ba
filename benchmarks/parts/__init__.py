"""The sides of a comparison. Each module with a `run` gets a process of its own."""
