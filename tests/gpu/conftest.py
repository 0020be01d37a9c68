import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr("samebit.kernels.gpu.batch.SEGMENT", 128)


@pytest.fixture(autouse=True)
def memory_for_other_processes():
    yield
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()
