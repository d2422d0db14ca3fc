"""The teacher of distillation: what it is shown, and how it scores the student's tokens, here or on a vLLM server."""
