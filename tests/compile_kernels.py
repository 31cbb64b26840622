"""Compile each Triton kernel for a GPU that is not here. Its interpreter checks no types."""

import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from dataselect.gpu import layers, resizing, sae_gradients, top_k
from dataselect.sae.codes import Codes


def compile_only(kernel, grid, *arguments, **constants):
    compiled = kernel.warmup(*arguments, grid=grid, **constants)
    assert compiled.asm["cubin"]
    print(compiled.name)


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    layers.launch = resizing.launch = sae_gradients.launch = top_k.launch = compile_only

    rows, matrix = torch.arange(4), torch.zeros(4, 768)
    top_k.top_columns(torch.zeros(4, 4096).bfloat16(), 32)
    top_k.push(rows, matrix.bfloat16(), matrix[0], matrix[:, :16], matrix[:, :16].int(), 3)
    sae_gradients.nested_errors(matrix, Codes(rows, rows, rows.float()), rows, 10, matrix)
    sae_gradients.add_rows(matrix, matrix, rows, rows, rows.float())
    layers.norm(torch.nn.LayerNorm(768).bfloat16(), matrix.bfloat16(), matrix.bfloat16())
    resizing.write_squares(torch.zeros(1, 224, 224, 3).byte(), [0], [torch.zeros(3, 9, 9).byte()])
