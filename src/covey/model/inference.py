"""A policy as the engine runs it: packed linear layers in the precision of computing, with LoRA merged in.

Those packed weights are the only tensors that sampling adds to the policy's. They are loaded and freed explicitly, so
nothing waits for the garbage collector, and a reload keeps their addresses for the graphs that read them.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from covey.kernels import kernels_for
from covey.kernels.interface import PackedLinear, soft_capped, widened
from covey.kernels.logprobs import logits_of
from covey.model.experts import is_experts, is_router, merged_weight, run_experts, weight_names
from covey.model.fused import FusedBody, is_llama_shaped
from covey.model.placement import Placement
from covey.model.policy import FastPolicy, hidden_states
from covey.model.quantization import NF4Linear, count_weights
from covey.model.sets import heads_of, present_gates


class Projection(nn.Module):
    """Linear layers that read the same input, as one packed product."""

    def __init__(self, layers: Sequence[Any], placement: Placement) -> None:
        super().__init__()
        self._layers, self._placement = tuple(layers), placement
        self._joined: Tensor | None = None
        self.packed: Any = None

    def forward(self, x: Tensor) -> Tensor:
        return self.packed(x.flatten(0, -2)).unflatten(0, x.shape[:-1])

    def join_weights(self) -> None:
        """Move the layers' weights into one tensor, so that packing them need not copy them."""
        if len(self._layers) > 1 and all(type(layer) is nn.Linear for layer in self._layers):
            self._joined = torch.cat([layer.weight.detach() for layer in self._layers])
            parts = self._joined.split([len(layer.weight) for layer in self._layers])
            for layer, part in zip(self._layers, parts, strict=True):
                layer.weight.data = part

    def load(self) -> None:
        precision = self._placement.precision
        weight = _concatenated([_merged(layer) for layer in self._layers]) if self._joined is None else self._joined
        bias = None if self._layers[0].bias is None else _concatenated([layer.bias for layer in self._layers])
        if self.packed is None:
            kernels = kernels_for(self._placement.device)
            self.packed = kernels.pack(weight.detach().to(precision), None if bias is None else bias.to(precision))
        else:
            self.packed.load(weight, bias)


class _Unmerged(Projection):
    """LoRA beside another projection's packed weights, which leaves those free to serve a second model.

    Adapters that are routed by token always run in this way.
    """

    def __init__(self, layers: Sequence[Any], placement: Placement, base: Projection) -> None:
        super().__init__(layers, placement)
        self._base = base

    def load(self) -> None:
        names = list(next(filter(_has_lora, self._layers)).lora_A)
        factors = [list(zip(*(_factors(layer, name) for layer in self._layers), strict=True)) for name in names]
        down = torch.cat([each for downs, _ in factors for each in downs]).T.to(self._placement.precision)
        up = torch.cat([torch.block_diag(*ups) for _, ups in factors], 1).T.to(self._placement.precision)
        if self.packed is None:
            self.packed = _LowRank(self._base.packed, down, up, is_routed=names != ["default"])
        else:
            self.packed.down.copy_(down)
            self.packed.up.copy_(up)


class _LowRank:
    """The columns of `down` are in one equal block per adapter."""

    def __init__(self, base: PackedLinear, down: Tensor, up: Tensor, is_routed: bool) -> None:
        self._base, self.down, self.up, self._is_routed = base, down, up, is_routed

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        narrow = x @ self.down
        if self._is_routed:
            gates = present_gates()
            narrow.view(1, len(x), gates.shape[2], -1).mul_(gates[..., None])
        return self._base(x, residual).addmm_(narrow, self.up)


class _Experts(Projection):
    """A layer's routed experts, as two packed grouped products."""

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        return run_experts(self._layers[0], self.packed, x, chosen, weights)

    def load(self) -> None:
        (module,), kernels = self._layers, kernels_for(self._placement.device)
        weights = (merged_weight(module, name).detach() for name in weight_names(module))
        if self.packed is None:
            self.packed = [kernels.pack_experts(weight.to(self._placement.precision)) for weight in weights]
        else:
            for packed, weight in zip(self.packed, weights, strict=True):
                packed.load(weight)


class SamplingWeights:
    """The packed weights of the models that decode together.

    With `owned`, the policies are copies that nothing else uses, so their weights may be moved.
    """

    def __init__(self, policies: Sequence[FastPolicy], owned: bool = False) -> None:
        self._projections: list[Projection] = []
        self._bases: dict[tuple[int, ...], Projection] = {}
        self._merging = len({policy.head.weight.data_ptr() for policy in policies}) == len(policies)
        self._merging &= all(policy.router is None for policy in policies)
        self.models = [SamplingModel(policy, partial(self._project, policy.placement)) for policy in policies]
        self._fused = [model.hidden for model in self.models if isinstance(model.hidden, FusedBody)]
        for projection in self._projections if owned and self._merging else ():
            projection.join_weights()

    def load(self) -> None:
        """Read the policies' weights as they now are."""
        for projection in self._projections:
            projection.load()
        for body in self._fused:
            body.load()

    def free(self) -> None:
        for projection in self._projections:
            projection.packed = None
        for body in self._fused:
            body.free()

    def _project(self, placement: Placement, *layers: Any) -> Any:
        if is_experts(layers[0]):  # two models that share their experts run them as they are
            return self._keep(_Experts(layers, placement)) if self._merging else layers[0]
        if self._merging:
            return self._keep(Projection(layers, placement))
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        if (key := tuple(_stored(base).data_ptr() for base in bases)) not in self._bases:
            self._bases[key] = self._keep(Projection(bases, placement))
        if any(map(_has_lora, layers)):
            return self._keep(_Unmerged(layers, placement, self._bases[key]))
        return self._bases[key]

    def _keep(self, projection: Projection) -> Projection:
        self._projections.append(projection)
        return projection


class SamplingModel:
    """A policy's forward pass with no gradient. All but its linear layers' weights are the policy's own."""

    def __init__(self, policy: FastPolicy, project: Callable[..., Projection]) -> None:
        self.policy, self._kernels, self._softcap = policy, kernels_for(policy.device), policy.head.softcap
        self.hidden: Callable[..., Tensor]
        """Maps a `Layout`, and transformers' inputs for a flat row, to the last layer's states, [T, width]."""
        self._head = None
        self._extras = [(head.inner, head.outer) for head in heads_of(policy.causal_lm).values()]
        if not is_packed(policy):
            self.hidden = partial(hidden_states, policy.body)
            return
        self._head = project(policy.causal_lm.get_output_embeddings())
        self._extras = [(project(inner), project(outer)) for inner, outer in self._extras]
        if is_llama_shaped(policy.body, _can_pack):
            self.hidden = FusedBody(policy.body, self._kernels, project, partial(_with_projections, project=project))
        else:
            self.hidden = partial(hidden_states, _with_projections(policy.body, project))

    def logits(self, hidden: Tensor, exploring: bool) -> Tensor:
        """Return [T, vocabulary], in float32 at least. If `exploring`, any heads are added."""
        scaled = self.policy.head_inputs
        if self._head is None:
            logits = logits_of(self._kernels, scaled(hidden), replace(self.policy.head, softcap=None))
        else:
            logits = self._head.packed.wide(scaled(hidden))
        for inner, outer in self._extras if exploring else ():
            logits += outer(scaled(inner(hidden).relu_()))
        return soft_capped(logits, self._softcap)


def is_packed(policy: FastPolicy) -> bool:
    """Whether sampling may copy its weights. A large frozen model is run as it is, with its adapter unmerged."""
    frozen = count_weights(policy, frozen_only=True) * policy.placement.precision.itemsize
    return frozen <= kernels_for(policy.device).most_copied_bytes


def packed_bytes(policy: FastPolicy) -> int:
    """Return an upper bound on the bytes of the policy's packed weights."""
    return count_weights(policy) * policy.placement.precision.itemsize if is_packed(policy) else 0


def _with_projections(body: nn.Module, project: Callable[..., Projection]) -> nn.Module:
    """Copy a body's modules, on the same weights, with a projection in place of each layer that can be packed."""
    replacements: dict[int, Any] = {id(each): each for each in (*body.parameters(), *body.buffers())}
    pending = [body]
    while pending:
        module = pending.pop()
        if _can_pack(module) or is_experts(module):
            replacements[id(module)] = project(module)
        elif (
            is_router(module)
            or hasattr(module, "base_layer")
            or hasattr(module, "modules_to_save")
            or not any(module.children())
        ):
            replacements[id(module)] = module
        else:
            pending += module.children()
    return copy.deepcopy(body, replacements)


def _can_pack(layer: Any) -> bool:
    """True of a linear layer, with at most adapters that only add B·A to it."""
    if type(getattr(layer, "base_layer", layer)) not in (nn.Linear, Conv1D, NF4Linear):
        return False
    if not _has_lora(layer):
        return True
    is_lora = bool(getattr(layer, "lora_A", ()))
    return is_lora and not layer.lora_variant and all(up.bias is None for up in layer.lora_B.values())


def _stored(base: Any) -> Tensor:
    return base.codes if isinstance(base, NF4Linear) else base.weight


def _has_lora(layer: Any) -> bool:
    return hasattr(layer, "base_layer")


def _factors(layer: Any, name: str = "default") -> tuple[Tensor, Tensor]:
    """Return A, and B with its scale. A layer with no adapter has a rank of 0."""
    if not _has_lora(layer):
        return layer.weight[:0], layer.weight[:, :0]
    return layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name]


def _merged(layer: Any) -> Tensor:
    """Return a layer's weight, [outputs, inputs]. An adapter is added in float32, so the sum is rounded once."""
    base = getattr(layer, "base_layer", layer)
    weight = base.weight.T if isinstance(base, Conv1D) else base.weight
    if not _has_lora(layer):
        return weight
    down, up = map(widened, _factors(layer))
    return torch.addmm(widened(weight), up, down)


def _concatenated(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
