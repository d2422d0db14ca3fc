"""Qwen3.5, which mixes Gated DeltaNet layers with attention."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Qwen3.5",
    model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    layer_types=("full_attention", "linear_attention"),
    recurrent=(("Qwen3_5GatedDeltaNet", "delta_net"), ("Qwen3_5MoeGatedDeltaNet", "delta_net")),
    offset_norms=("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"),
    gated_mlps=("Qwen3_5MLP", "Qwen3_5MoeMLP"),
)
