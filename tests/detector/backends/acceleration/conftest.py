import pytest
import torch


@pytest.fixture(autouse=True)
def seeded(one_thread):
    torch.manual_seed(0)
    yield
    torch.set_num_threads(1)
