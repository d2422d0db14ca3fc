"""Qwen3.5, which mixes Gated DeltaNet layers with attention."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Qwen3.5",
    model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    fast=False,
)
