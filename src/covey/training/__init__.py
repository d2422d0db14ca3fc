"""Running one job: training, evaluation, generation or export. `loop.py` is the training loop."""
