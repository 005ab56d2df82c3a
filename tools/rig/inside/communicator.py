"""vLLM's device collectives, over gloo."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class RigCommunicator(DeviceCommunicatorBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
            # This imports FlashInfer's collectives, which in 0.27's need Python 3.12.
            from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager

            # Data-parallel replicas pool their tokens for the MoE, as they do by default on CUDA.
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)
            self.dispatch = self.all2all_manager.dispatch
            self.dispatch_router_logits = self.all2all_manager.dispatch_router_logits
            self.combine = self.all2all_manager.combine

    def all_reduce(self, input_: Tensor) -> Tensor:
        # The base class works in place, but vLLM's operator promises Inductor a new tensor.
        total: Tensor = super().all_reduce(input_.clone())
        return total

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if dim != 0:
            raise NotImplementedError("as on CUDA, only rows can be gathered")
        if isinstance(input_, Tensor):
            return self._gather_rows(input_, sizes)
        return [self._gather_rows(tensor, sizes) for tensor in input_]

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        shares = self.all_reduce(input_).split(sizes or input_.shape[dim] // self.world_size, dim)
        own: Tensor = shares[self.rank_in_group]
        return own.clone()

    def _gather_rows(self, own: Tensor, sizes: list[int] | None) -> Tensor:
        sizes = sizes or [len(own)] * self.world_size
        gathered = own.new_empty(sum(sizes), *own.shape[1:])
        for rank, share in enumerate(gathered.split(sizes)):
            if rank == self.rank_in_group:
                share.copy_(own)
            # As bytes, because gloo does not know FP8.
            self.broadcast(share.view(torch.uint8), rank)
        return gathered
