"""The parts of reconstruction.py."""
