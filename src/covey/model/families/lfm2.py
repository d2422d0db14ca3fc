"""LFM2, which mixes short convolutions with attention."""

from covey.model.families.family import Family

FAMILY = Family(
    name="LFM2",
    model_types=("lfm2", "lfm2_moe"),
    since_transformers=(5, 22),  # before, its convolutions were not given the forward pass's keywords
    layer_types=("full_attention", "conv"),
    recurrent=(("Lfm2ShortConv", "short_convolution"), ("Lfm2MoeShortConv", "short_convolution")),
    norms=("Lfm2RMSNorm", "Lfm2MoeRMSNorm"),
    numbered_mlps=("Lfm2MLP", "Lfm2MoeMLP"),
)
