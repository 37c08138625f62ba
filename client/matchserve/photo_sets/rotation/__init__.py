"""Settles one quarter turn for each photo, since learned models match only photos that are about the same way up.

`probing.py` measures the angle between a few pairs, and `solving.py` chooses the turns that suit those angles best.
"""
