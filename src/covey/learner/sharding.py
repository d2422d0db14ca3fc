"""Spreading a model's weights over the ranks with FSDP2. Each rank holds some of every weight's rows."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from covey.model.loading import on_the_same_weights
from covey.ranks import Ranks

Model = TypeVar("Model", bound=nn.Module)


def sharded_copy(model: Model, ranks: Ranks) -> Model:
    """With one rank, the model itself. The copy's gradients are the mean of the ranks'."""
    if ranks.size == 1:
        return model
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    twin = on_the_same_weights(model)
    mesh = init_device_mesh(next(model.parameters()).device.type, (ranks.size,))
    names = {name for module in twin.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    for module in reversed(list(twin.modules())):
        if isinstance(module, nn.Embedding):
            module.sparse = False  # a sparse gradient cannot be scattered
        if type(module).__name__ in names or module is twin:
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return twin


def is_sharded(tensor: Tensor) -> bool:
    """Told without importing DTensor, which takes a second."""
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """This rank's rows, as a view."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def own_rows(length: int, ranks: Ranks) -> range:
    """FSDP2 cuts as `torch.chunk` does, so the last ranks may have few rows, or none."""
    each = -(-length // ranks.size)
    return range(length)[ranks.rank * each : (ranks.rank + 1) * each]


@torch.no_grad()
def gather_into(whole: Mapping[str, Tensor], shards: Mapping[str, Any]) -> None:
    """A weight at a time, so that this takes little room."""
    for name, shard in shards.items():
        if is_sharded(shard):
            whole[name].copy_(shard.full_tensor())
