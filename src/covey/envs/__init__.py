"""Environments and tools for multi-turn episodes. Nothing here imports torch."""
