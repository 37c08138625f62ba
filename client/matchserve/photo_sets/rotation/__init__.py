"""Settles one angle for each photo, since learned models match only photos that are about the same way up.

`probing.py` measures the angles between a few pairs, `headings.py` makes them agree, and `solving.py` chooses how to
turn each photo.
"""
