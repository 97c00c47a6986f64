import pytest
import torch

CARDS = torch.cuda.device_count()
on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not CARDS, reason="needs a CUDA device")]
