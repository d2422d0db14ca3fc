"""Lab models: tiny transformers, warm-started on a generated task, on which a whole run takes under a minute."""
