"""The tensor maths of RL algorithms: rewards → advantages → token weights → objective.

Parts use only tensor methods, so a config can be validated without importing torch.

Shapes: G groups, K responses per group, R rewards, T response tokens (padded), N responses per micro-batch.
"""
