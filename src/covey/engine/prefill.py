"""Computing prompts, each distinct prefix once."""

from collections.abc import Sequence

from torch import Tensor

from covey.model.attention import TreeLayout
from covey.model.blocks import Scoring
from covey.model.policy import FastPolicy
from covey.model.prefix_tree import TokenIds, build_tree, common_prefix

PREFILL_TOKENS = 4096  # a soft limit on one pass


class Prefiller:
    """Computes a call's prompts a few at a time, keeping the prefix that they all share from one time to the next."""

    def __init__(self, policy: FastPolicy, prompts: Sequence[TokenIds]) -> None:
        self._policy = policy
        # A prompt's last token is always computed, since it gives the first logits.
        self._shared = min(common_prefix(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
        self._shared_states: Tensor | None = None

    def __call__(self, prompts: Sequence[TokenIds]) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Each prompt's last hidden state, the row's keys and values, and each prompt's places in that row."""
        policy, known = self._policy, 0 if self._shared_states is None else self._shared
        tree = build_tree(prompts, self._shared)
        layout = _Recorder(TreeLayout(tree, policy.device, known), self._shared_states, policy)
        hidden = policy.tree_hidden(tree, layout, known)
        assert layout.states is not None
        if self._shared_states is None:
            self._shared_states = layout.states[:, :, :, : self._shared].clone()
        last = policy.tensor([path[-1] - known for path in tree.paths])
        return hidden[last], layout.states, [policy.tensor(path) for path in tree.paths]


class _Recorder:
    def __init__(self, layout: TreeLayout, known_states: Tensor | None, policy: FastPolicy) -> None:
        self._layout, self._known_states = layout, known_states
        self._layers = policy.body.config.num_hidden_layers
        self.states: Tensor | None = None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        known = self._layout.known
        if self.states is None:
            _, heads, length, size = key.shape
            self.states = key.new_empty(self._layers, 2, heads, known + length, size)
            if self._known_states is not None:
                self.states[:, :, :, :known] = self._known_states
        keys, values = self.states[layer]
        keys[:, known:], values[:, known:] = key[0], value[0]
        return self._layout.attend(layer, query, keys[None], values[None], scoring)
