"""Reward functions, and the grader that runs them in worker processes. Nothing here imports torch."""
