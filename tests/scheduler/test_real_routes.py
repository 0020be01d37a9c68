"""Routed experts and a tight sliding pool, on the real kernels."""

import numpy as np
import pytest
import torch

from samebit.base.errors import FatalError
from samebit.base.generation import GenerationParams
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.protocol.messages import Generate, Prefilled, Sampled
from samebit.scheduler.devices.cpu import Cpu
from samebit.scheduler.runner.runner import ModelRunner
from samebit.scheduler.scheduler import Scheduler

from support.families import tiny_model
from support.models import load, save
from support.ranks import on_ranks
from support.requests import tokens
from support.scripted import check_invariants

ROUTED = {"enable_return_routed_experts": True}


def serve(scheduler, *prompts, **params):
    """Each choice's results and the bytes of its routes, and how many tokens were cached."""
    params = GenerationParams(**{"logprobs": 1, "return_routed_experts": True} | params)
    seeds, results, routes, cached = tuple(range(params.n)), {}, {}, 0
    arrivals = [Generate(number, (prompt,), params, seeds) for number, prompt in enumerate(prompts)]
    while arrivals or not scheduler.idle:
        for message in scheduler.step([arrivals.pop()] if arrivals else []):
            if isinstance(message, Prefilled):
                routes |= {(message.request, choice): message.routes or b"" for choice in seeds}
                cached += message.cached_tokens
            elif isinstance(message, Sampled):
                results.setdefault((message.request, message.choice), []).append(message.result)
                routes[message.request, message.choice] += message.routes or b""
        check_invariants(scheduler)
    return results, routes, cached


class Replaying(Cpu):
    """Like a graph, a replay leaves its routes in the arrays of its recording, and tells nobody."""

    queues = True

    def record(self, forward, blanks):
        recorder = forward.__self__.recorder

        def replay(batch):
            recorded = recorder._of_size[rows := len(batch.tokens)]
            hidden = forward(batch)
            for number, experts in recorded.items():
                experts[:] = recorder._of_size[rows][number]
            recorder._of_size[rows] = recorded
            return hidden

        for blank in blanks:
            forward(blank)
        return [replay] * len(blanks)


@pytest.mark.parametrize("kernels", ["auto", pytest.param("triton", marks=pytest.mark.triton)])
def test_routes_are_those_of_transformers_and_a_dense_layers_are_zero(tmp_path, kernels):
    model, prompt = tiny_model("qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1]), tokens(21)
    small = {"context_length": 32, "max_running_requests": 2, "chunked_prefill_size": 14}
    scheduler = load(save(model, tmp_path), dtype="float32", kernels=kernels, **small, **ROUTED)
    results, routes, _ = serve(scheduler, prompt, max_tokens=4)
    sequence = [*prompt, *(result.token for result in results[0, 0])]
    model.set_experts_implementation("eager")  # its grouped matmul takes no odd sizes
    with torch.no_grad():
        logits = model(torch.tensor([sequence[:-1]]), output_router_logits=True).router_logits
    first, last = (layer.topk(3).indices.sort().values.numpy() for layer in logits)
    expected = np.stack([first, 0 * first, last], axis=1)
    assert np.frombuffer(routes[0, 0], np.uint8).reshape(-1, 3, 3).tolist() == expected.tolist()
    assert serve(scheduler, prompt, max_tokens=4) == (results, routes, 16)


def test_a_tight_sliding_pool_recorded_passes_and_ranks_change_no_bit_and_no_route(tmp_path):
    folder = save(tiny_model("gpt_oss", sliding_window=20), tmp_path)
    prompts = [tokens(150) + tokens(3 + 20 * own, own) for own in range(3)]
    params = {"n": 2, "max_tokens": 30, "presence_penalty": -2, "allowed_token_ids": (1, 2)}  # which drafts guess at
    results, routes, _ = serve(load(folder, disable_radix_cache=True, **ROUTED), *prompts, **params)
    assert serve(load(folder), *prompts, **params, return_routed_experts=False)[0] == results

    def work(scheduler, runner, _):
        *answers, cached = serve(scheduler, *prompts, **params)
        assert runner.info.sliding.pages < runner.info.kv_pages / 2 and cached and scheduler.speculator.accepted
        return answers

    tight = ROUTED | {"max_total_tokens": 512, "max_running_requests": 2, "chunked_prefill_size": 16}
    assert on_ranks(2, folder, work, **tight) == [[results, routes]] * 2
    settings = Settings(model_path=str(folder), **tight)
    runner = ModelRunner(config := prepare_model(settings), settings, Replaying(settings, config))
    assert work(Scheduler(runner, settings), runner, 0) == [results, routes]


def test_a_dense_model_refuses_the_flag(tmp_path):
    with pytest.raises(FatalError, match="--enable-return-routed-experts needs experts, and this llama model has none"):
        load(save(tiny_model("llama"), tmp_path), **ROUTED)
