import pytest

from support.scripted_fleet import ScriptedFleet


@pytest.fixture
def ring():
    return ScriptedFleet("mixed", "mixed", "mixed", enable_lora=True, chunked_prefill_size=16)
