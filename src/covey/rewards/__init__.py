"""Reward functions, and the grader that runs them in worker processes. Nothing here imports torch.

To add a built-in reward, subclass `base.Reward` and give it a name in `registry.REWARDS`. `functions.py` calls the
rewards that users write in the style of TRL or verl.
"""
