"""How models are described and kept in a repository."""
