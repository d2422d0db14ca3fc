"""Converting messages to tokens and back."""
