"""gpt-oss, which has attention sinks, and experts with biases."""

from covey.model.families.family import Family

FAMILY = Family(
    name="gpt-oss",
    model_types=("gpt_oss",),
    norms=("GptOssRMSNorm",),
)
