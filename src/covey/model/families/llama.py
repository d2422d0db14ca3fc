"""Llama 2 and 3, and the models that reuse its code, such as SmolLM2."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Llama",
    model_types=("llama",),
    fused=True,
    norms=("LlamaRMSNorm",),
    gated_mlps=("LlamaMLP",),
)
