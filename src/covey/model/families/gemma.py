"""Gemma 1 to 3. Gemma 2 caps its attention scores and its logits."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Gemma",
    model_types=("gemma", "gemma2", "gemma3", "gemma3_text"),
    offset_norms=("GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm"),
    gated_mlps=("GemmaMLP", "Gemma2MLP", "Gemma3MLP"),
)
