"""The grammars' real processes, behind the scripted ring: their limits, and what is left when they end."""

import asyncio
import contextlib
import errno
import signal
import time
from pathlib import Path
from unittest import mock

import msgspec
import psutil
import pytest
from costly_requests import GRAMMARS

from samebit.config.limits import Limits
from samebit.scheduler.grammar import worker_process, workers
from samebit.scheduler.grammar.interface import Refusal
from samebit.scheduler.grammar.workers import WorkerProcess

from support.client import COMPLETIONS, events, refusal, streamed, until, whole
from support.scripted import Ring
from support.server import watching
from support.toy_tokenizers import ids

BODY = {"prompt": "Sea", "seed": 1, "max_tokens": 12, "logprobs": 1}
WORDS = BODY | {"regex": "[a-z]{9}", "n": 3}
ENDLESS = BODY | {"regex": "[a-z]{5000}", "max_tokens": 5000}


def processes():
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if "samebit.scheduler.grammar.worker_process" in child.cmdline() else []
    return sorted(found, key=lambda process: process.pid)


def status_of(process):
    return dict(line.split(":\t") for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())


@contextlib.asynccontextmanager
async def serving(**settings):
    ring = Ring(workers=workers.WorkerProcesses, **settings)
    try:
        async with ring.serve() as client:
            yield ring, client
            await until(lambda: not ring.busy)
        ring.assert_empty()
    finally:
        ring.scheduler.grammars.close()
    await until(lambda: not processes())


@pytest.mark.parametrize("overlap", [False, True])
async def test_processes_give_the_bits_of_one_thread_and_only_the_cache_stays(client, overlap):
    async with serving(overlap=overlap) as (_, real):
        assert not processes()
        assert (await streamed(real, **WORDS))["choices"] == (await whole(client, **WORDS))["choices"]
        await until(lambda: len(processes()) == 2)
        assert await refusal(real, **BODY, regex="(?=a)", stream=True) == await refusal(client, **BODY, regex="(?=a)")
        panic = await refusal(real, **BODY, ebnf='start: %regex {"substring_chunks": ["", ""]}')
        assert "fault of its own" in panic[1]


async def test_a_grammar_that_takes_too_long_is_refused_when_it_compiles_or_later():
    async with serving(max_grammar_ms=100) as (_, client):
        for name in "optional letters", "chain of rules":
            message = (await refusal(client, **BODY | GRAMMARS[name], stream=True))[1]
            assert "100 ms" in message and "--max-grammar-ms" in message
        quick_at_first = 'start: "!" s\ns: s s | s s s | s s s s | /./'
        *first, last = await events(
            client, **BODY | {"ebnf": quick_at_first, "max_tokens": 900, "logit_bias": {ids(" green")[0]: 100}}
        )
        assert first[0]["choices"][0]["text"][0] == "!" and "--max-grammar-ms" in last["error"]["message"]
        await whole(client, **WORDS)


async def test_a_grammar_that_takes_too_much_memory_is_refused_whether_on_the_heap_or_the_stack():
    chain = "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(25000)) + 'r25000: "b"'
    async with serving(max_grammar_memory=16 << 20, max_grammar_ms=10**6) as (_, client):
        for body in {"regex": "[a-z]?" * 80000}, {"ebnf": chain}:
            assert f"{16 << 20} bytes (--max-grammar-memory)" in (await refusal(client, **BODY | body))[1]
        await whole(client, **WORDS)


async def test_a_choice_whose_masks_would_pass_the_memory_limit_goes_on_in_new_workers(client):
    body = BODY | {"regex": r"[\w ]{1,3000}", "max_tokens": 500, "min_tokens": 500, "allowed_token_ids": [32, 97, 98]}
    async with serving(max_grammar_memory=8 << 20) as (_, real):
        assert (await whole(real, **body))["choices"] == (await whole(client, **body))["choices"]


async def test_only_two_grammars_compile_at_once():
    async with serving(max_grammar_ms=10**6, max_grammar_memory=1 << 30) as (ring, client):
        await whole(client, **WORDS)
        await until(lambda: len(processes()) == 2)
        slow = [{"regex": "[a-z]?" * 80000 + end} for end in "123"]
        asking = [asyncio.create_task(client.post(COMPLETIONS, json=BODY | body).__aenter__()) for body in slow]
        await until(lambda: len(ring.scheduler.grammars._compiling) == 3 and len(processes()) >= 4)
        await until(lambda: sum(processes()[-1].cpu_times()[:2]) > 0.05)
        assert len(processes()) == 4
        for _ in slow:
            await until(lambda: len(processes()) > 2)
            (oldest := processes()[2]).kill()
            await until(lambda: oldest not in processes())
        assert [(await one).status for one in asking] == [500] * 3


async def test_a_worker_that_gets_no_cpu_is_not_refused_and_delays_no_other_choice(client):
    body = ENDLESS | {"max_tokens": 300}
    async with serving(max_grammar_ms=200) as (ring, real):
        ring.steps_per_turn, asking = 0, asyncio.create_task(whole(real, **body))
        await until(lambda: ring.step() or len(processes()) == 3)
        (worker := processes()[-1]).suspend()
        ring.steps_per_turn, stopped = 1, time.monotonic()
        await whole(real, **body | {"max_tokens": 20})  # with the same grammar
        await asyncio.sleep(stopped + 0.4 - time.monotonic())
        assert not asking.done()
        worker.resume()
        assert (await asking)["choices"] == (await whole(client, **body))["choices"]


async def test_a_worker_whose_client_leaves_gets_a_signal_that_ends_it_even_in_the_middle_of_a_mask():
    async with serving() as (ring, client):
        async with client.post(COMPLETIONS, json=ENDLESS | {"stream": True}):
            await until(lambda: sum(stream.completion_tokens for stream in ring.manager.streams) > 1)
            (worker := processes()[-1]).suspend()
            await until(lambda: worker.status() == psutil.STATUS_STOPPED)
        await until(lambda: not ring.busy)
        status = status_of(worker)
        worker.resume()
        pending, caught, ignored = (int(status[name], 16) for name in ("ShdPnd", "SigCgt", "SigIgn"))
        assert pending & ~caught & ~ignored == 1 << signal.SIGIO - 1


async def test_killed_processes_fail_only_their_own_choice_with_a_500_and_come_back():
    async with serving() as (_, client):
        asking = asyncio.create_task(client.post(COMPLETIONS, json=ENDLESS).__aenter__())
        await until(lambda: len(processes()) == 3)
        killed = processes()
        with watching({process: process.pid for process in killed}) as ended:  # orphans leave the list before they end
            for process in killed:
                process.kill()
            assert (await asking).status == 500 and "was killed" in await (await asking).text()
            await until(lambda: ended(0) and not processes())
        await whole(client, **ENDLESS | {"max_tokens": 5})


async def test_a_worker_that_cannot_start_fails_only_its_request(monkeypatch):
    def no_files():
        raise OSError(errno.EMFILE, "Too many open files")

    async with serving() as (_, client):
        await whole(client, **WORDS)
        with monkeypatch.context() as patch:
            patch.setattr(workers, "socket_pair", no_files)
            for body in WORDS, BODY | {"regex": "new"}:
                response = await client.post(COMPLETIONS, json=body)
                assert response.status == 500 and "Too many open files" in await response.text()
        await whole(client, **WORDS)


def test_a_workers_last_answer_counts_even_if_its_end_is_reported_first():
    answer = Refusal("it has look-around")
    channel = mock.Mock(**{"recv.side_effect": [b"", msgspec.msgpack.encode(answer)]})
    assert WorkerProcess(Limits(), channel).receive(0) == answer


async def test_a_given_output_is_replayed_and_a_wrong_token_in_it_is_named(client):
    body = ENDLESS | {"max_tokens": 610, "n": 2, "resume_token_ids": [97] * 600}
    async with serving() as (_, real):
        assert (await whole(real, **body))["choices"] == (await whole(client, **body))["choices"]
        _, message = await refusal(real, **body | {"resume_token_ids": [97] * 300 + [49, 97]})
        assert "resume_token_ids has the token 49" in message


def test_each_token_of_a_replay_has_the_time_limit(monkeypatch):
    process, timers = object.__new__(worker_process._Process), []
    process._limits = Limits(max_grammar_ms=9000)
    monkeypatch.setattr(worker_process, "consume", lambda *_: timers.append(signal.getitimer(signal.ITIMER_PROF)[0]))
    process._replay(None, (1, 2, 3))
    assert [round(seconds) for seconds in timers] == [9] * 3
