"""Image files, and the upright, resized view of them that a detector sees."""
