import pytest
from ranks import Ranks


@pytest.fixture(scope="session")
def groups():
    """By size. Each starts when it is first used."""
    groups = {size: Ranks(size) for size in (1, 2, 3, 4)}
    yield groups
    for group in groups.values():
        group.close()


@pytest.fixture(scope="session")
def nccl():
    group = Ranks(1, "nccl")
    yield group
    group.close()
