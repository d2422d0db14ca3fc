"""Ministral 3, which scales its queries by their position."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Ministral 3",
    model_types=("ministral3",),
    norms=("Ministral3RMSNorm",),
    gated_mlps=("Ministral3MLP",),
)
