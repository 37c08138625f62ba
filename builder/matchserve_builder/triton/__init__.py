"""A built model as Triton wants it: its configs, its folders, and their installation in a repository."""
