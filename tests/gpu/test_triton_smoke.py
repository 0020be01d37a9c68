"""The quickest proof that a card works: a real server starts on it, samples, and rescores its samples."""

import pytest
from shapes import TINY, write_shape

from support.client import whole
from support.gpu import ON_GPU
from support.server import launch

pytestmark = pytest.mark.triton


async def test_a_server_rescores_its_own_samples(tmp_path):
    folder = write_shape("Qwen3-0.6B", tmp_path, **{} if ON_GPU else TINY)
    asked = {"prompt": list(range(300, 320)), "logprobs": 2, "echo": True, "return_token_ids": True, "top_p": 0.9}
    flags = "--kernels", "triton", "--load-format", "dummy", "--max-total-tokens", 4096, "--disable-radix-cache"
    with launch(folder, *flags) as server:
        async with server.client() as client:
            for sampled in (await whole(client, **asked, n=2, max_tokens=5, ignore_eos=True))["choices"]:
                again = asked | {"prompt": asked["prompt"] + sampled["token_ids"], "max_tokens": 0}
                [rescored] = (await whole(client, **again))["choices"]
                assert rescored["logprobs"]["token_logprobs"] == sampled["logprobs"]["token_logprobs"]
                assert len(set(sampled["logprobs"]["token_logprobs"])) == 25
