import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support.scripted import Ring  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=300)
settings.load_profile("seeded")


@pytest.fixture
def ring():
    return Ring()


@pytest.fixture
async def client(ring):
    async with ring.serve() as client:
        yield client
