"""Two models, token by token: records, summaries and sweeps. Nothing here imports torch."""
