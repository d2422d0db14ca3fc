"""Choosing tokens with two models: selective replacement, and extrapolation. arXiv 2603.22117."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.engine.config import Gate, GuideConfig
from covey.engine.protocol import Sampling
from covey.engine.sampling import Draft, draw
from covey.model.pair import Contrast, entropy

_UNCERTAINTIES: dict[Gate, Callable[[Contrast], Tensor]] = {
    "entropy": lambda both: entropy(both.base),
    "entropy-tuned": lambda both: entropy(both.tuned),
    "kl": Contrast.kl_tuned_base,
    "kl-base": Contrast.kl_base_tuned,
    "kl-mean": lambda both: (both.kl_tuned_base() + both.kl_base_tuned()) / 2,
}


@dataclass(frozen=True)
class Guided:
    """A `Chooser` for a base and a tuned model. Until the gate fires, a response is the base model's for that seed."""

    guide: GuideConfig

    def __call__(self, drafts: Sequence[Draft], logits: Sequence[Tensor], sampling: Sampling) -> None:
        both = Contrast.of_logits(*logits)
        choices = draw(both.base[:, : both.vocabulary].clone(), [draft.random for draft in drafts], sampling)
        proposed = torch.tensor([choice.token for choice in choices], device=both.base.device)
        if fired := [row for row, fires in enumerate(self._fires(both, proposed, drafts)) if fires]:
            beyond = both.extrapolated(proposed.new_tensor(fired), self.guide.gamma)
            for row, choice in zip(fired, draw(beyond, [drafts[row].second for row in fired], sampling), strict=True):
                completion = drafts[row].completion
                completion.fired.append(len(completion.token_ids))
                if choice.token != choices[row].token:
                    completion.changed.append(len(completion.token_ids))
                choices[row] = choice
        for draft, choice in zip(drafts, choices, strict=True):
            draft.add(choice, sampling)

    def _fires(self, both: Contrast, proposed: Tensor, drafts: Sequence[Draft]) -> list[bool]:
        gate, tau = self.guide.gate, self.guide.tau
        if gate == "random":
            return [draft.second.random() < tau for draft in drafts]
        return (both.delta(proposed) <= tau if gate == "delta" else _UNCERTAINTIES[gate](both) >= tau).tolist()
