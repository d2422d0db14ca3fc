"""Two models' next-token distributions, set against each other. arXiv 2603.22117."""

from dataclasses import dataclass

import torch
from torch import Tensor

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
