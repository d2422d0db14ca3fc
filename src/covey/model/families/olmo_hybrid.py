"""OLMo Hybrid, which mixes Gated DeltaNet layers with attention."""

from covey.model.families.family import Family

FAMILY = Family(
    name="OLMo Hybrid",
    model_types=("olmo_hybrid",),
    layer_types=("full_attention", "linear_attention"),
    recurrent=(("OlmoHybridGatedDeltaNet", "separate_delta_net"),),
    norms=("OlmoHybridRMSNorm",),
    gated_mlps=("OlmoHybridMLP",),
)
