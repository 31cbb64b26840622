"""A function's kernels recorded as one CUDA graph, so that Python need not start them one by one."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor


class Replay:
    """Stands in for `function` on inputs shaped like `example`. Threads may share it, each on its stream."""

    def __init__(self, function: Callable[[Tensor], tuple[Tensor, ...]], example: Tensor) -> None:
        self._graph, self._free, self._lock = torch.cuda.CUDAGraph(), torch.cuda.Event(), threading.Lock()
        self._input, stream = example.clone(), torch.cuda.Stream(example.device)
        stream.wait_stream(torch.cuda.current_stream(example.device))
        with torch.cuda.stream(stream):
            function(self._input)  # compiles the kernels and picks the algorithms
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = function(self._input)

    def __call__(self, inputs: Tensor) -> tuple[Tensor, ...]:
        with self._lock, torch.cuda.device_of(inputs):
            torch.cuda.current_stream().wait_event(self._free)
            self._input.copy_(inputs)
            self._graph.replay()
            outputs = tuple(output.clone() for output in self._outputs)
            self._free.record()
        return outputs
