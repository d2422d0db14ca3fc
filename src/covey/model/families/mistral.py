"""Mistral 7B and its dense successors."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Mistral",
    model_types=("mistral",),
    fused=True,
    norms=("MistralRMSNorm",),
    gated_mlps=("MistralMLP",),
)
