"""Granite 4, which mixes Mamba2 layers with attention."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Granite 4",
    model_types=("granitemoehybrid",),
    layer_types=("full_attention", "linear_attention"),
    recurrent=(("GraniteMoeHybridMambaLayer", "mamba2"),),
    norms=("GraniteMoeHybridRMSNorm",),
    joined_mlps=("GraniteMoeHybridMLP",),
)
