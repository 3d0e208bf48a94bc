import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """These products are small, and on busy cores torch's threads spin while they wait."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
