"""OLMo 1 to 3, and OLMoE."""

from covey.model.families.family import Family

FAMILY = Family(
    name="OLMo",
    model_types=("olmo", "olmo2", "olmo3", "olmoe"),
    norms=("Olmo2RMSNorm", "Olmo3RMSNorm", "OlmoeRMSNorm"),
    gated_mlps=("OlmoMLP", "Olmo2MLP", "Olmo3MLP"),
)
