"""A run's config: its schema, loading it, and comparing two. Nothing here imports torch."""
