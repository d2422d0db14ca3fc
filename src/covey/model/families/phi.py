"""Phi-1 to Phi-4."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Phi",
    model_types=("phi", "phi3"),
    norms=("Phi3RMSNorm",),
)
