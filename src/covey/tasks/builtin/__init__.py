"""The built-in tasks. `tasks/registry.py` lists them by name."""
