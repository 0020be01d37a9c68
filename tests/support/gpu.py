"""Where the Triton kernels run in this test run, and their sampler behind the CPU's NumPy signature."""

import os

import torch

from samebit.kernels.gpu.backend import TritonKernels

ON_GPU = os.environ["TRITON_INTERPRET"] == "0"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = ["bfloat16", "float16", "float32"]


def triton_kernels(dtype, vocab_size=0):
    return TritonKernels(DEVICE, dtype, vocab_size)


class TritonSampler:
    def score(self, logits, queries):
        return self._ask(logits, queries, [])[0]

    def sample(self, logits, draws):
        return self._ask(logits, [], draws)[1]

    def _ask(self, logits, scores, draws):
        ask = triton_kernels("float32", logits.shape[1]).query(scores, draws)
        return ask(torch.as_tensor(logits, device=DEVICE)).wait()
