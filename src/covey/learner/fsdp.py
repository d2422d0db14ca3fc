"""Shards a model across ranks with FSDP2. Each rank holds a slice of every weight's first dimension."""

from collections.abc import Set
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from covey.model.activation_checkpointing import repeated_layers
from covey.model.copies import move_frozen_weights, on_the_same_weights
from covey.model.critic import Backbone
from covey.model.memory import free_memory
from covey.model.placement import is_sharded
from covey.model.policy import Policy
from covey.utils.distributed import Ranks

Model = TypeVar("Model", bound=Policy | Backbone)

_REPLICATED_FRACTION = 0.5  # of a device's free memory, the most that a whole frozen base may take


def replicate_frozen_weights(policy: Policy, ranks: Ranks) -> set[Tensor]:
    """Put the frozen weights whole on each rank's device if they fit on all, and return those that were.

    FSDP2 would otherwise gather them twice per micro-batch. They cost nothing if the local engine already holds them.
    """
    if ranks.size == 1:
        return set()
    placement, frozen = policy.placement, {weight for weight in policy.parameters() if not weight.requires_grad}
    absent = (w for w in frozen if (w.device, w.dtype) != (placement.device, placement.dtype_of(w)))
    free = free_memory(placement.device) // (ranks.local_size if placement.device.type == "cpu" else 1)
    if not all(ranks.gather(sum(map(placement.bytes_of, absent)) <= _REPLICATED_FRACTION * free)):
        return set()
    move_frozen_weights(policy)
    return set(frozen)


def sharded_copy(model: Model, ranks: Ranks, replicated: Set[Tensor] = frozenset()) -> Model:
    """Return a sharded copy of the model, or the model itself on one rank. Gradients are averaged over ranks.

    Weights are copied and cast one layer at a time. The `replicated` ones stay whole, and shared with the model.
    """
    if ranks.size == 1:
        return model
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    sharded: Model = on_the_same_weights(model)
    whole = {own for own, weight in zip(sharded.parameters(), model.parameters(), strict=True) if weight in replicated}
    placement = model.placement
    mesh = init_device_mesh(placement.device.type, (ranks.size,))
    mixed = MixedPrecisionPolicy(placement.precision, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for embedding in sharded.modules():
        if isinstance(embedding, nn.Embedding):
            embedding.sparse = False  # a sparse gradient cannot be scattered
    modules: list[nn.Module] = [*reversed(repeated_layers(sharded)), sharded]
    for module in modules:  # no more than one layer is ever whole on the device
        placement.move_to_device(module)
        precision = mixed if placement.low_precision else MixedPrecisionPolicy()
        fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=precision, ignored_params=whole)
    return sharded


def local(tensor: Any) -> Tensor:
    """Return a detached view of this rank's shard, or of the whole tensor if it is not sharded."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def local_rows(length: int, ranks: Ranks) -> range:
    """Return the rows in this rank's shard. FSDP2 splits like `torch.chunk`, so the last ranks may have none."""
    chunk_size = -(-length // ranks.size)
    return range(length)[ranks.rank * chunk_size : (ranks.rank + 1) * chunk_size]
