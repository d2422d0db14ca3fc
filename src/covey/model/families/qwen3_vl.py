"""Qwen3-VL, dense and with experts."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Qwen3-VL",
    model_types=("qwen3_vl", "qwen3_vl_text", "qwen3_vl_moe", "qwen3_vl_moe_text"),
    norms=("Qwen3VLTextRMSNorm", "Qwen3VLMoeTextRMSNorm"),
    gated_mlps=("Qwen3VLTextMLP", "Qwen3VLMoeTextMLP"),
)
