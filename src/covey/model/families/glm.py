"""GLM-4 and GLM-4.5. The latter has routed experts beside shared ones."""

from covey.model.families.family import Family

FAMILY = Family(
    name="GLM",
    model_types=("glm4", "glm4_moe"),
    norms=("Glm4RMSNorm", "Glm4MoeRMSNorm"),
    gated_mlps=("Glm4MoeMLP",),
)
