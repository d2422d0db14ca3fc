"""Sampling episodes for problems, and grading them in groups."""
