"""The dense Qwen3 models."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Qwen3",
    model_types=("qwen3",),
    fused=True,
    norms=("Qwen3RMSNorm",),
    gated_mlps=("Qwen3MLP",),
)
