"""The Python engine's real processes inside other people's programs: scripts, notebooks and Ray actors."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from tqdm import tqdm

from samebit import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams

from support.models import save, tiny_llama
from support.ray_cluster import local_ray
from support.server import children_of, watching

PARAMS = {"n": 2, "seed": 1, "logprobs": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save(tiny_llama(max_position_embeddings=100000), tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def expected(folder):
    with LLM(folder) as llm:
        return llm.generate("Salt marsh", SamplingParams(**PARAMS))[0].outputs


def test_closing_ends_the_processes_although_a_fork_has_come_and_gone(folder, expected):
    with LLM(folder) as llm, watching(children_of(os.getpid())) as all_ended:
        if (fork := os.fork()) == 0:  # as a data loader's worker
            try:
                llm.generate("Sea")
            except RuntimeError as error:
                llm.close()
                os._exit("fork" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(fork, 0)[1] == 0
        assert llm.generate("Salt marsh", SamplingParams(**PARAMS))[0].outputs == expected
        assert llm.get_tokenizer().eos_token == "<eos>" and not all_ended(0)
        llm.close()
        assert all_ended(0)


def test_max_logprobs_raises_the_limit(folder):
    with LLM(folder, max_logprobs=50) as llm:
        assert len(llm.score([1, 2], top_logprobs=50)[0].prompt_logprobs[1]) in (50, 51)
        with pytest.raises(ValueError, match="the limit is 50"):
            llm.score([1, 2], top_logprobs=51)


def test_a_dead_child_raises(folder):
    def kill_and_make_a_bar(**options):
        os.kill(children_of(os.getpid())["scheduler"], signal.SIGKILL)
        return tqdm(**options)

    with LLM(folder) as llm, pytest.raises(RuntimeError, match="scheduler process was killed"):
        llm.generate("Sea", SamplingParams(max_tokens=99000, ignore_eos=True), use_tqdm=kill_and_make_a_bar)


def test_a_model_that_fails_to_load_raises_and_leaves_no_process(tmp_path):
    (save(tiny_llama(), tmp_path) / "model.safetensors").write_text("not weights")
    with pytest.raises(RuntimeError, match="cannot read"):
        LLM(tmp_path)
    assert children_of(os.getpid()) == {}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", "ctrl-c"])
def test_a_script_with_no_main_guard_cleans_up(folder, expected, tmp_path, ending):
    script = f"""
        from samebit import LLM, SamplingParams
        llm = LLM({folder!r})
        print(llm.generate("Salt marsh", SamplingParams(**{PARAMS}))[0].outputs, flush=True)
        if input() == "ctrl-c":
            llm.generate("Sea", SamplingParams(max_tokens=99000, ignore_eos=True))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    options = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | {"encoding": "utf-8", "cwd": tmp_path}
    with subprocess.Popen([sys.executable, "script.py"], **options) as process:
        assert process.stdout.readline() == f"{expected}\n"
        children = children_of(process.pid)
        with watching(children) as all_ended:
            print(ending, file=process.stdin, flush=True)
            if ending == "ctrl-c":
                while "1/1" not in process.stderr.readline():
                    pass
                process.stderr.readline()  # the second bar begins
                process.send_signal(signal.SIGINT)
            rest, errors = process.communicate(timeout=60)
            assert all_ended(0) and len(children) == 2
    assert (rest, process.returncode) == ("", 0 if ending == "exit" else -signal.SIGINT)
    assert errors.count("Traceback") == (ending == "ctrl-c"), errors


@pytest.mark.slow
def test_in_a_notebook(folder, expected):
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell, new_notebook

    cells = [
        f"from samebit import *\nparams = SamplingParams(**{PARAMS})",
        f"print(LLM({folder!r}).generate('Salt marsh', params)[0].outputs)",
        f"engine = AsyncLLM.from_engine_args(AsyncEngineArgs({folder!r}))",
        "print([output async for output in engine.generate('Salt marsh', params, 'r')][-1].outputs)",
    ]
    ran = NotebookClient(new_notebook(cells=list(map(new_code_cell, cells))), timeout=120).execute()
    printed = [output.text for cell in ran.cells for output in cell.outputs if output.get("name") == "stdout"]
    assert "".join(printed) == f"{expected}\n" * 2


@pytest.mark.slow
def test_in_a_ray_actor(folder, expected, monkeypatch, tmp_path):
    for name, value in local_ray(tmp_path).items():
        monkeypatch.setenv(name, value)
    import ray

    @ray.remote
    class Worker:
        def __init__(self, arguments):
            self.engine = AsyncLLM.from_engine_args(arguments)

        async def rollout(self, params, request_id):
            return [output async for output in self.engine.generate("Salt marsh", params, request_id)][-1]

        async def pid(self):
            return os.getpid()

    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    try:
        worker = Worker.remote(AsyncEngineArgs(model=folder))
        outputs = ray.get([worker.rollout.remote(SamplingParams(**PARAMS), str(i)) for i in range(8)], timeout=300)
        assert [output.outputs for output in outputs] == [expected] * 8
        children = children_of(ray.get(worker.pid.remote()))
        with watching(children) as all_ended:
            ray.kill(worker)
            assert all_ended(30) and len(children) == 2
    finally:
        ray.shutdown()


@pytest.mark.slow
def test_a_forked_process_can_make_an_engine_of_its_own(folder):
    script = f"""
import multiprocessing
from samebit import LLM, SamplingParams

def generate():
    with LLM({str(folder)!r}) as llm:
        llm.generate([1], SamplingParams(bad_words=["a"]))  # which is admitted in a thread

generate()
child = multiprocessing.get_context("fork").Process(target=generate, daemon=True)
child.start()
child.join(60)
assert child.exitcode == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)
