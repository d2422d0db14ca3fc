"""GPT-2, which has learned positions and transposed linear layers."""

from covey.model.families.family import Family

FAMILY = Family(
    name="GPT-2",
    model_types=("gpt2",),
)
