"""The device of the tests that need a GPU. With COVEY_TEST_DEVICE=cpu they run anywhere, which checks the tests."""

import os

import pytest
import torch

DEVICE = torch.device(os.environ.get("COVEY_TEST_DEVICE", "cuda:0"))
ON_GPU = DEVICE.type == "cuda"
MARKS = [
    pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="no CUDA device"),
    pytest.mark.filterwarnings("error:.*which is slower"),  # no fast path may fall back
]
