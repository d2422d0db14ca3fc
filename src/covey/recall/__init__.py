"""Teaching a model to recall the rules of a policy: its data, and the settings of its training."""
