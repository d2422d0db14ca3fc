"""LFM2, which mixes short convolutions with attention."""

from covey.model.families.family import Family

FAMILY = Family(
    name="LFM2",
    model_types=("lfm2", "lfm2_moe"),
    fast=False,
)
