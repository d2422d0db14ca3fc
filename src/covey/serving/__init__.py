"""An OpenAI-compatible HTTP server. It knows the two dialects, and leaves sampling to a handler."""
