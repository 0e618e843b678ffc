"""Collectives for the processes that share a batch under `torchrun`. No-ops in one process."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")
Batch = TypeVar("Batch", bound=Any)

# Other ranks wait for as long as rank 0 scores the run. If it exits, its sockets close at once.
_CONTROL_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank, and the number of processes."""

    rank: int = 0
    size: int = 1
    control_group: Any = None
    """The Gloo group for `broadcast_object`. NCCL would abort a rank that waits for 10 minutes."""

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which alone writes files and prints."""
        return self.rank == 0

    def select_shard(self, batch: Batch) -> Batch:
        """Return this process's slice of `batch`, which has one element per image."""
        shard_size = len(batch) // self.size
        return batch[self.rank * shard_size : (self.rank + 1) * shard_size]  # type: ignore[no-any-return]

    def all_gather(self, shard: Tensor) -> Tensor:
        """Concatenate all processes' shards. The operation is differentiable."""
        return shard if self.size == 1 else _Gather.apply(shard, self)

    def broadcast_object(self, value: T) -> T:
        """Return the main process's `value`."""
        objects = [value]
        if self.size > 1:
            distributed.broadcast_object_list(objects, group=self.control_group)
        return objects[0]

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Average gradients over the processes, each of which computes the whole batch's loss."""
        if self.size > 1:
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            flattened = torch.cat([gradient.flatten() for gradient in gradients])
            distributed.all_reduce(flattened)
            means = (flattened / self.size).split([gradient.numel() for gradient in gradients])
            for gradient, mean in zip(gradients, means, strict=True):
                gradient.copy_(mean.view(gradient.shape))


SINGLE_PROCESS = DistributedContext()


class _Gather(torch.autograd.Function):
    """Unlike `torch.distributed.nn.functional.all_gather`, this supports `torch.compile`."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, distributed_context: DistributedContext) -> Tensor:
        ctx.distributed_context = distributed_context
        shard = shard.contiguous()
        shards = [torch.empty_like(shard) for _ in range(distributed_context.size)]
        distributed.all_gather(shards, shard)
        return torch.cat(shards)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return ctx.distributed_context.select_shard(total), None


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Join the processes that `torchrun` started, if it started this one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield SINGLE_PROCESS
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        control_group = distributed.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
        yield DistributedContext(
            distributed.get_rank(), distributed.get_world_size(), control_group
        )
    finally:
        distributed.destroy_process_group()
