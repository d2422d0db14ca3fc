"""Reading rows, prompts and images from files, the hub and Python objects. Nothing here imports torch."""
