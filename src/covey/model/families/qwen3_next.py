"""Qwen3-Next, which has Gated DeltaNet layers, attention and routed experts."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Qwen3-Next",
    model_types=("qwen3_next",),
    layer_types=("full_attention", "linear_attention"),
    recurrent=(("Qwen3NextGatedDeltaNet", "interleaved_delta_net"),),
    offset_norms=("Qwen3NextRMSNorm",),
    gated_mlps=("Qwen3NextMLP",),
)
