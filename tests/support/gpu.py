"""Where the Triton kernels run in this test run, and their sampler behind the CPU's NumPy signature."""

import os

import torch

from samebit.kernels.gpu._kernels import TritonKernels

ON_GPU = os.environ["TRITON_INTERPRET"] == "0"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = ["bfloat16", "float16", "float32"]
# Changes to a real shape that make it small enough for the interpreter.
TINY = {"vocab_size": 1100, "num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 60, "head_dim": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def triton_kernels(dtype, vocab_size=0):
    return TritonKernels(DEVICE, dtype, vocab_size)


class TritonSampler:
    def score(self, logits, queries):
        return self._ask(logits, queries, [])[0]

    def sample(self, logits, draws):
        return self._ask(logits, [], draws)[1]

    def _ask(self, logits, scores, draws):
        ask = triton_kernels("float32", logits.shape[1]).ask(scores, draws)
        return ask(torch.as_tensor(logits, device=DEVICE)).wait()
