"""Random models of real sizes, which need no download. The GPU tests and the benchmarks share them."""

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES = {  # Qwen2.5's, but for the first two, which suit a CPU
    "tiny": ((64, 96, 2, 4, 2), 500),
    "small": ((256, 768, 4, 4, 2), 8192),
    "0.5B": ((896, 4864, 24, 14, 2), 151_936),
    "1.5B": ((1536, 8960, 28, 12, 2), 151_936),
    "7B": ((3584, 18944, 28, 28, 4), 152_064),
    "32B": ((5120, 27648, 64, 40, 8), 152_064),
}


def model(size, device, dtype=torch.float32, **changes):
    shape, vocabulary = SIZES[size]
    config = Qwen2Config(
        **dict(zip(_NAMES, shape, strict=True)) | changes,
        vocab_size=vocabulary,
        tie_word_embeddings=size not in ("7B", "32B"),
        max_position_embeddings=32_768,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save(size, device, folder):
    """With a tokenizer that gives each byte a token, and a template that adds nothing to a message."""
    pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    pieces += [f"w{i}" for i in range(len(pieces), SIZES[size][1])]
    tokenizer = Qwen2Tokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    model(size, device, torch.bfloat16).save_pretrained(folder)
    return str(folder)
