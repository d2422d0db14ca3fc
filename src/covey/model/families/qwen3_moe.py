"""Qwen3 with routed experts."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Qwen3-MoE",
    model_types=("qwen3_moe",),
    fused=True,
    norms=("Qwen3MoeRMSNorm",),
    gated_mlps=("Qwen3MoeMLP",),
)
