import atexit
import gc
import importlib
import logging.handlers
import os
import signal
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support.scripted import Ring  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=300)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--soak-requests", type=int, help="how many each soak test sends")
    parser.addoption("--kernels-from", help="a folder with other builds of the C++ kernels, to test in their place")
    parser.addoption("--gpu", action="store_true", help="run the tests of the Triton kernels, on a GPU")


def pytest_configure(config):
    """Before anything imports torch or Triton. The servers that tests start inherit this."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # The idle threads of torch and of NumPy spin, on cores that the other tests need.
    os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_NUM_THREADS="1")
    if config.option.kernels_from:
        use_kernels_from(Path(config.option.kernels_from).resolve())
    if not config.option.gpu:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
        return
    os.environ.update(TRITON_INTERPRET="0", HF_HUB_OFFLINE="1")
    import torch

    if not torch.cuda.is_available():
        raise pytest.UsageError(f"torch {torch.__version__} finds no GPU; `make test` interprets the same kernels")


def use_kernels_from(folder):
    class Finder:
        def find_spec(self, name, *_):
            return PathFinder.find_spec(name, [str(folder)]) if name.startswith("samebit.kernels.") else None

    sys.meta_path.insert(0, Finder())
    assert Path(importlib.import_module("samebit.kernels._portable").__file__).parent == folder


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("triton"):
            item.add_marker("slow")  # the interpreter takes a third of a second for a step

    def runs(item):
        needs_gpu = item.get_closest_marker("gpu")
        return needs_gpu or item.get_closest_marker("triton") if config.option.gpu else not needs_gpu

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking all of torch and transformers, as they are imported and ever after."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked


@pytest.fixture(autouse=True)
def no_hidden_fault(request):
    """The server gets over many a fault with the right answer. Only a test that looks at the log may cause one."""
    logged = logging.handlers.BufferingHandler(capacity=10**6)
    logging.getLogger("samebit.base.faults").addHandler(logged)
    yield
    logging.getLogger("samebit.base.faults").removeHandler(logged)
    assert "caplog" in request.fixturenames or not logged.buffer, logged.buffer[0].getMessage()


@pytest.fixture
def ring():
    return Ring()


@pytest.fixture
async def client(ring):
    async with ring.serve() as client:
        yield client
