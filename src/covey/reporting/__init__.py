"""HTML pages and terminal summaries of runs. Nothing here imports torch."""
