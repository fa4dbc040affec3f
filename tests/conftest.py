import os

import pytest
import torch

# Test processes run side by side, and tiny tensors gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# The Hub's client overflows on a timeout of 2³¹ milliseconds or more.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 10**6:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(10**6)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
