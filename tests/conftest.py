import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that the workers finish together."""
    longest = ("tests/study/test_released.py", "tests/study/", "tests/test_docs.py")
    items.sort(key=lambda item: [not item.nodeid.startswith(prefix) for prefix in longest])


@pytest.fixture(scope="session")
def public_data():
    """The directory of public test data, which is not part of the repository."""
    directory = os.environ.get("BAGSHIFT_TEST_DATA")
    if not directory:
        pytest.skip("BAGSHIFT_TEST_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture(autouse=True)
def limit_torch_threads():
    """Use one torch thread: on small tensors and a busy CPU, more only add contention."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)
