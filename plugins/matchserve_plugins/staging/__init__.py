"""Kernels that bring photos and features to a network, and take its features away. They need no tensor cores.

Each launch takes a table of jobs, so that photos and features of any size share it.
"""
