"""General helpers that know nothing of training."""
