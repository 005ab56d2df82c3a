"""A step's own list of its requests' KV pages, for an engine that has no block table to give.

SGLang keeps a slot for each token of each possible request, which is far too large to copy after a
hit, and its scheduler rewrites that while the step runs. So one launch before the forward gathers
the step's part into buffers that stay where they are, as a graph needs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nanprobe.device import ops


class Requests(NamedTuple):
    """A step's requests. The tensors are on the device, and hold int32 or int64."""

    slots: Tensor  # int32, with a row for each possible request and a column for each token
    rows: Tensor  # each request's row of that
    lengths: Tensor
    query_lens: Tensor | int  # one number if it is the same for all
    extra: int = 0  # tokens that `lengths` leaves out


class PageIndex:
    """Entries past the step's requests have no rows and no pages."""

    def __init__(self, device: torch.device, kernels: str, requests: int, pages: int) -> None:
        self._kernels = ops.implementation(ops.choose_kernels(kernels, device))
        self.most_requests, self.page_size = requests, 1
        sizes = [requests, requests + 1, requests + 1, pages]
        with torch.inference_mode(False):
            self.words = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
            self.lengths, self.query_starts, self.page_starts, self.pages = self.words.split(sizes)
        none = self.lengths[:0]
        self.fill(Requests(self.pages[None], none, none, 0))  # which compiles the kernel

    def fill(self, requests: Requests) -> None:
        """Queue the launch. Pages that do not fit are left out, but counted in `page_starts`."""
        if len(requests.rows) > self.most_requests:
            raise ValueError(f"a step has more than {self.most_requests} requests")
        self._kernels.index_pages(self, requests)

    def table(self, requests: int) -> Tensor:
        """View the pages as a probe's table, whose rows all share the one list."""
        return torch.as_strided(self.pages, (requests, len(self.pages)), (0, 1))
