"""An untrained Llama, and a vocabulary learnt from the text that it will see."""

import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

_END, _UNKNOWN = "<|end|>", "<|unknown|>"
_ROLES = {role: f"<|{role}|>" for role in ("system", "user", "assistant", "tool")}
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# A token is never longer than a digit, a tag, a word or a run of signs.
_TOKEN_PATTERN = Regex(r"\d| ?</?\w+>| ?[A-Za-z_]+| ?[^\w\s<]+ ?|\s")
_MAX_VOCAB_SIZE = 512
_HEAD_SIZE = 16
_CONTEXT_LENGTH = 1024


def save_blank_model(
    folder: Path, texts: Iterable[str], *, width: int, layers: int, seed: int, **settings: Any
) -> None:
    """Save a randomly initialised Llama, with a BPE tokenizer trained on `texts`. `settings` go to its config."""
    tokenizer = _learn_tokenizer(texts)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // _HEAD_SIZE,
        max_position_embeddings=_CONTEXT_LENGTH,
        initializer_range=0.06,  # the usual 0.02 suits models ten times as wide
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **settings,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _learn_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    core = Tokenizer(models.BPE(unk_token=_UNKNOWN))
    core.pre_tokenizer = pre_tokenizers.Split(_TOKEN_PATTERN, "isolated")
    core.decoder = decoders.Fuse()
    trainer = trainers.BpeTrainer(
        vocab_size=_MAX_VOCAB_SIZE,
        special_tokens=[_END, _UNKNOWN, *_ROLES.values()],
        initial_alphabet=list(string.ascii_letters + string.digits + string.punctuation + " \n"),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=_END, pad_token=_END, unk_token=_UNKNOWN, chat_template=_TEMPLATE
    )
