"""Granite 4, which mixes Mamba2 layers with attention."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Granite 4",
    model_types=("granitemoehybrid",),
    fast=False,
)
