"""SmolLM3, some of whose layers have no rotary embedding."""

from covey.model.families.family import Family

FAMILY = Family(
    name="SmolLM3",
    model_types=("smollm3",),
    norms=("SmolLM3RMSNorm",),
    gated_mlps=("SmolLM3MLP",),
)
