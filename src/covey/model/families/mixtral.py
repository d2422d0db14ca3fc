"""Mixtral, which is Mistral with routed experts."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Mixtral",
    model_types=("mixtral",),
    fused=True,
    norms=("MixtralRMSNorm",),
)
