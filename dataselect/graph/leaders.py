"""Each query's best scores so far, while tiles of scores go by."""

import numpy as np
import torch
from torch import Tensor

from dataselect.devices import has_triton
from dataselect.jit import kernel


class Leaders:
    """`ids` [queries, size] are in no order, and −1 where fewer scores were offered."""

    def __init__(self, queries: int, size: int, device: torch.device) -> None:
        self.scores = torch.full((queries, size), -torch.inf, device=device)
        self.ids = torch.full((queries, size), -1, dtype=torch.int32, device=device)

    def offer(self, queries: Tensor, dots: Tensor, bias: Tensor, first_id: int) -> None:
        """Scores are `dots + bias`, for ids from `first_id`. Rows and columns beyond those are padding."""
        on_gpu = self.offer_triton if has_triton(dots.device) else self.offer_torch
        (self.offer_numba if dots.device.type == "cpu" else on_gpu)(queries, dots, bias, first_id)

    def offer_triton(self, queries: Tensor, dots: Tensor, bias: Tensor, first_id: int) -> None:
        from dataselect.gpu.top_k import push

        push(queries, dots, bias, self.scores, self.ids, first_id)

    def offer_numba(self, queries: Tensor, dots: Tensor, bias: Tensor, first_id: int) -> None:
        arrays = (queries, dots.float(), bias, self.scores, self.ids)
        _push(*(array.numpy() for array in arrays), first_id)

    def offer_torch(self, queries: Tensor, dots: Tensor, bias: Tensor, first_id: int) -> None:
        scores = torch.cat([self.scores[queries], dots[: len(queries), : len(bias)] + bias], 1)
        size = self.ids.shape[1]
        self.scores[queries], places = scores.topk(size, sorted=False)
        earlier = self.ids[queries].gather(1, places.clamp(max=size - 1))
        self.ids[queries] = torch.where(places < size, earlier, (places - size + first_id).int())


@kernel()
def _push(
    queries: np.ndarray,
    dots: np.ndarray,
    bias: np.ndarray,
    scores: np.ndarray,
    ids: np.ndarray,
    first_id: int,
) -> None:
    """A query's leaders are a heap with the worst on top, which most runs of 64 scores never reach."""
    for place, query in enumerate(queries):
        heap, names = scores[query], ids[query]
        for start in range(0, len(bias), 64):
            run, run_bias = dots[place, start : start + 64], bias[start : start + 64]
            worst, better = heap[0], False
            for column in range(len(run_bias)):
                better |= run[column] + run_bias[column] > worst
            if better:
                for column in range(len(run_bias)):
                    score = run[column] + run_bias[column]
                    if score > heap[0]:
                        _replace_worst(heap, names, score, first_id + start + column)


@kernel()
def _replace_worst(heap: np.ndarray, names: np.ndarray, score: float, name: int) -> None:
    at = 0
    while 2 * at + 1 < len(heap):
        child = 2 * at + 1
        if child + 1 < len(heap):
            child += heap[child + 1] < heap[child]
        if heap[child] >= score:
            break
        heap[at], names[at], at = heap[child], names[child], child
    heap[at], names[at] = score, name
