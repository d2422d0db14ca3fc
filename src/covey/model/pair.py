"""A base model and a tuned one loaded together, and the contrast of their distributions (arXiv 2603.22117)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.model.config import ModelConfig
from covey.model.copies import on_the_same_weights
from covey.model.info import ModelInfo
from covey.model.loading import load_adapter, load_full_weights
from covey.model.placement import pick_device
from covey.model.policy import Continuation, FastPolicy, Policy
from covey.model.support import why_not_fast

FLOOR = -100.0  # for log-probs, as the difference of two that are −∞ is NaN


@dataclass(frozen=True)
class Contrast:
    """Log-probs at temperature 1, [positions, vocabulary]. One model's vocabulary may be padded beyond the other's."""

    base: Tensor
    tuned: Tensor

    @classmethod
    def of_logits(cls, base: Tensor, tuned: Tensor) -> "Contrast":
        """Overwrites both."""
        return cls(torch.log_softmax(base, -1, out=base), torch.log_softmax(tuned, -1, out=tuned))

    @property
    def vocabulary(self) -> int:
        """How many ids both models have."""
        return min(self.base.shape[1], self.tuned.shape[1])

    def at(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each model's log-prob of one token a position."""
        base, tuned = (each.gather(1, tokens[:, None])[:, 0].clamp(min=FLOOR) for each in (self.base, self.tuned))
        return base, tuned

    def delta(self, tokens: Tensor) -> Tensor:
        base, tuned = self.at(tokens)
        return tuned - base

    def kl_tuned_base(self) -> Tensor:
        return _kl(self._shared(self.tuned), self._shared(self.base))

    def kl_base_tuned(self) -> Tensor:
        return _kl(self._shared(self.base), self._shared(self.tuned))

    def extrapolated(self, rows: Tensor, gamma: float) -> Tensor:
        """Logits (1 + γ)·log p_tuned − γ·log p_base at some positions. What either model rules out stays out."""
        base, tuned = self.base[rows, : self.vocabulary], self.tuned[rows, : self.vocabulary]
        ruled_out = base.isneginf() | tuned.isneginf()
        mixed = tuned.clamp_(min=FLOOR).mul_(1 + gamma).sub_(base.clamp_(min=FLOOR), alpha=gamma)
        return mixed.masked_fill_(ruled_out, -torch.inf)

    def _shared(self, logprobs: Tensor) -> Tensor:
        return logprobs if logprobs.shape[1] == self.vocabulary else logprobs[:, : self.vocabulary].log_softmax(-1)


def entropy(logprobs: Tensor) -> Tensor:
    return -logprobs.exp().mul_(logprobs).nansum(-1)  # 0·(−∞) is 0 here


def _kl(p: Tensor, q: Tensor) -> Tensor:
    """KL(p ‖ q), which rounding could take just below 0."""
    return p.clamp(min=FLOOR).sub_(q.clamp(min=FLOOR)).mul_(p.exp()).sum(-1).clamp_(min=0)


CHUNK_LOGITS = 2**23  # of each model, held at a time


@dataclass(frozen=True)
class ModelPair:
    """Both are on the fast path, or neither is."""

    base: Policy
    tuned: Policy

    def __post_init__(self) -> None:
        assert self.base.shares_prefixes == self.tuned.shares_prefixes

    @property
    def vocabulary(self) -> int:
        """How many ids both models have."""
        return min(len(policy.causal_lm.get_output_embeddings().weight) for policy in (self.base, self.tuned))

    @torch.no_grad()
    def contrasts(self, turns: Sequence[Continuation]) -> Iterator[tuple[Contrast, Tensor]]:
        """The distributions just before each response token, turn after turn and a few at a time, with those tokens."""
        rows = max(1, CHUNK_LOGITS // self.vocabulary)
        tokens = self.base.tensor([token for turn in turns for token in turn.response_ids]).split(rows)
        logits = (policy.response_logits(turns, rows) for policy in (self.base, self.tuned))
        for own, base, tuned in zip(tokens, *logits, strict=True):
            yield Contrast.of_logits(base, tuned), own


def _only_adds(source: ModelInfo) -> bool:
    """Whether loading its adapter leaves the full weights as they are. Saved biases and some initialisations do not."""
    if source.adapter is None:
        return True
    from peft import PeftConfig, load_peft_weights

    config = PeftConfig.from_pretrained(source.adapter, revision=source.adapter_revision)
    if getattr(config, "init_lora_weights", None) not in (True, False, "gaussian"):
        return False
    return all(".lora_" in name for name in load_peft_weights(source.adapter, "cpu", revision=source.adapter_revision))


def load_pair(config: ModelConfig, base: ModelInfo, tuned: ModelInfo) -> tuple[ModelPair, str | None]:
    """The pair, and why it is on the plain path if the fast one was wanted.

    Adapters are not merged, so two models on the same full weights hold those once. Both are in float32 on any
    device, since bfloat16's rounding is as large as what training does to most tokens.
    """
    device = pick_device(config.device)
    first = load_full_weights(base).to(device)
    same_weights = (base.base, base.revision) == (tuned.base, tuned.revision) and all(map(_only_adds, (base, tuned)))
    second = on_the_same_weights(first) if same_weights else load_full_weights(tuned).to(device)
    models = [load_adapter(*each).requires_grad_(False) for each in ((first, base), (second, tuned))]
    reasons = (why_not_fast(Policy(model, processor=tuned.processor)) for model in models)
    reason = next(filter(None, reasons), None) if config.fast_path else None
    kind = FastPolicy if config.fast_path and reason is None else Policy
    pair = ModelPair(*(kind(model, processor=tuned.processor) for model in models))
    if pair.base.tower is not None and pair.tuned.tower is not None:
        pair.tuned.tower.share_if_alike(pair.base.tower)
    return pair, reason
