"""Episodes that are played by the user's own agent, which calls the model through an OpenAI-compatible endpoint."""
