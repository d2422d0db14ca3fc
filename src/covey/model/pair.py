"""Loads a base model and a tuned model together, and compares their token distributions (arXiv 2603.22117)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.model.adapters import load_adapter
from covey.model.config import ModelConfig
from covey.model.copies import on_the_same_weights
from covey.model.coverage import why_not_fast
from covey.model.info import ModelInfo
from covey.model.loading import load_full_weights, without_unused_towers
from covey.model.placement import pick_device
from covey.model.policy import Continuation, FastPolicy, Policy
from covey.model.quantization import quantize_base
from covey.model.support import Objection

CHUNK_LOGITS = 2**23  # of each model, held at a time
MIN_LOGPROB = -100.0  # for log-probs, as the difference of two that are −∞ is NaN


@dataclass(frozen=True)
class Contrast:
    """Two models' log-probs at temperature 1, each [positions, vocabulary]. Vocabulary padding may differ."""

    base: Tensor
    tuned: Tensor

    @classmethod
    def of_logits(cls, base: Tensor, tuned: Tensor) -> "Contrast":
        """Build a contrast from logits, normalising both tensors in place."""
        return cls(torch.log_softmax(base, -1, out=base), torch.log_softmax(tuned, -1, out=tuned))

    @property
    def vocabulary(self) -> int:
        """The number of token ids that both models have."""
        return min(self.base.shape[1], self.tuned.shape[1])

    def at(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the base and tuned log-probs of one token per position, each [positions]."""
        base, tuned = (each.gather(1, tokens[:, None])[:, 0].clamp(min=MIN_LOGPROB) for each in (self.base, self.tuned))
        return base, tuned

    def delta(self, tokens: Tensor) -> Tensor:
        """Return the tuned log-prob minus the base log-prob of one token per position."""
        base, tuned = self.at(tokens)
        return tuned - base

    def kl_tuned_base(self) -> Tensor:
        return _kl(self._shared(self.tuned), self._shared(self.base))

    def kl_base_tuned(self) -> Tensor:
        return _kl(self._shared(self.base), self._shared(self.tuned))

    def extrapolated(self, rows: Tensor, gamma: float) -> Tensor:
        """Return logits (1 + γ)·log p_tuned − γ·log p_base at `rows`, or −∞ where either model gives −∞."""
        base, tuned = self.base[rows, : self.vocabulary], self.tuned[rows, : self.vocabulary]
        ruled_out = base.isneginf() | tuned.isneginf()
        mixed = tuned.clamp_(min=MIN_LOGPROB).mul_(1 + gamma).sub_(base.clamp_(min=MIN_LOGPROB), alpha=gamma)
        return mixed.masked_fill_(ruled_out, -torch.inf)

    def _shared(self, logprobs: Tensor) -> Tensor:
        return logprobs if logprobs.shape[1] == self.vocabulary else logprobs[:, : self.vocabulary].log_softmax(-1)


def entropy(logprobs: Tensor) -> Tensor:
    """Return the entropy of each row of log-probs, in nats."""
    return -logprobs.exp().mul_(logprobs).nansum(-1)  # 0·(−∞) is 0 here


def _kl(p: Tensor, q: Tensor) -> Tensor:
    """Return KL(p ‖ q) for each row of log-probs, clamped at 0 against rounding error."""
    return p.clamp(min=MIN_LOGPROB).sub_(q.clamp(min=MIN_LOGPROB)).mul_(p.exp()).sum(-1).clamp_(min=0)


@dataclass(frozen=True)
class ModelPair:
    """A base and a tuned policy. Both are on the fast path, or neither is."""

    base: Policy
    tuned: Policy

    def __post_init__(self) -> None:
        assert self.base.shares_prefixes == self.tuned.shares_prefixes

    @property
    def vocabulary(self) -> int:
        """The number of token ids that both models have."""
        return min(len(policy.causal_lm.get_output_embeddings().weight) for policy in (self.base, self.tuned))

    @torch.no_grad()
    def contrasts(self, turns: Sequence[Continuation]) -> Iterator[tuple[Contrast, Tensor]]:
        """Yield both models' distributions before each response token, in chunks, with the chunk's token ids."""
        rows = max(1, CHUNK_LOGITS // self.vocabulary)
        tokens = self.base.tensor([token for turn in turns for token in turn.response_ids]).split(rows)
        logits = (policy.response_logits(turns, rows) for policy in (self.base, self.tuned))
        for chunk, base, tuned in zip(tokens, *logits, strict=True):
            yield Contrast.of_logits(base, tuned), chunk


def _leaves_base_unchanged(model_info: ModelInfo) -> bool:
    """Return whether loading the adapter leaves the base weights intact. Saved biases and some inits do not."""
    if model_info.adapter is None or model_info.routed is not None:
        return True
    from peft import PeftConfig, load_peft_weights

    config = PeftConfig.from_pretrained(model_info.adapter, revision=model_info.adapter_revision)
    if getattr(config, "init_lora_weights", None) not in (True, False, "gaussian"):
        return False
    return all(
        ".lora_" in name for name in load_peft_weights(model_info.adapter, "cpu", revision=model_info.adapter_revision)
    )


def load_pair(
    config: ModelConfig, base: ModelInfo, tuned: ModelInfo, objection: Objection = why_not_fast
) -> tuple[ModelPair, str | None]:
    """Load both models. Also returns the reason for using the plain path, if the fast one was requested.

    Adapters are not merged, so two models with the same base share its weights. Both run in float32 on every device,
    because bfloat16's rounding error is as large as training's effect on most tokens.
    """
    device = pick_device(config.device)
    quantizing = config.quantize != "none"
    first = load_full_weights(base).to("cpu" if quantizing else device)
    same_weights = (base.base, base.revision) == (tuned.base, tuned.revision) and all(
        map(_leaves_base_unchanged, (base, tuned))
    )
    second = on_the_same_weights(first) if same_weights else load_full_weights(tuned).to(first.device)
    models = [load_adapter(*each).requires_grad_(False) for each in ((first, base), (second, tuned))]
    for model in models:
        without_unused_towers(model, tuned, unchanged=False)
    if quantizing:
        models = [quantize_base(model, device).to(device) for model in models]
    reasons = (objection(Policy(model, processor=tuned.processor)) for model in models)
    reason = next(filter(None, reasons), None) if config.fast_path else None
    kind = FastPolicy if config.fast_path and reason is None else Policy
    pair = ModelPair(*(kind(model, processor=tuned.processor) for model in models))
    if pair.base.vision_encoder is not None and pair.tuned.vision_encoder is not None:
        pair.tuned.vision_encoder.share_cache_if_equal(pair.base.vision_encoder)
    return pair, reason
