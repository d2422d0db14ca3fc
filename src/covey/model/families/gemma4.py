"""Gemma 4, whose heads differ per layer, and whose last layers reuse the keys of earlier ones."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Gemma 4",
    model_types=("gemma4", "gemma4_text"),
    fast=False,
)
