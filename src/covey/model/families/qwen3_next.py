"""Qwen3-Next, which has Gated DeltaNet layers, attention and routed experts."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Qwen3-Next",
    model_types=("qwen3_next",),
    fast=False,
)
