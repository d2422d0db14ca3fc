"""Nemotron-H, each of whose layers is Mamba2, attention, an MLP or routed experts."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Nemotron-H",
    model_types=("nemotron_h",),
    layer_types=("full_attention", "linear_attention", "mlp", "moe"),
    recurrent=(("NemotronHMamba2Mixer", "mamba2"),),
    norms=("NemotronHRMSNorm",),
)
