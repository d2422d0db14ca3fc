"""Qwen2 and Qwen2.5, with Qwen2.5-VL."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Qwen2",
    model_types=("qwen2", "qwen2_5_vl", "qwen2_5_vl_text"),
    fused=True,
    norms=("Qwen2RMSNorm", "Qwen2_5_VLRMSNorm"),
    gated_mlps=("Qwen2MLP", "Qwen2_5_VLMLP"),
)
