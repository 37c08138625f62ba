"""Which photos to match with which. `chooser.py` combines the ways that the others provide."""
