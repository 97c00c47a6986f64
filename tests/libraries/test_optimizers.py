"""8-bit optimizers from the real packages, with sharded state and a resume."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from shardtrain import export, full_state_dict
from shardtrain.tensor.sharded import Sharded
from tests.models import Block, Stack, squared
from tests.ranks import on_cpu_ranks
from tests.training import Task, batches, quiet_trainer

pytestmark = on_cpu_ranks  # the packages' CUDA kernels need a real card
WIDTH, RATE = 64, 1e-2  # the weights have the 4,096 elements from which state is quantised


def optimizer(package, parameters):
    if package == "bitsandbytes":
        from bitsandbytes.optim import AdamW8bit
    else:
        from torchao.optim import AdamW8bit
    return AdamW8bit(parameters, lr=RATE, eps=1e-4)


def fit(package, strategy, epochs, ckpt_path=None, save_to=None):
    """Returns the weights, and the bytes of 8-bit state on this rank."""
    torch.manual_seed(0)
    net = Stack(partial(Block, WIDTH, WIDTH), depth=2, width=WIDTH)
    module = Task(net, squared, partial(optimizer, package))
    data = DataLoader(list(batches(lambda: torch.randn(4, WIDTH), 2, data_rank=0)), None)
    trainer = quiet_trainer(strategy, max_epochs=epochs)
    # torchao would compile its update, which takes a minute, for DDP alone.
    with torch.compiler.set_stance("force_eager" if strategy == "ddp" else "default"):
        trainer.fit(module, data, ckpt_path=ckpt_path)
    if save_to:
        trainer.save_checkpoint(save_to)
    values = [value for own in trainer.optimizers[0].state.values() for value in own.values()]
    codes = [getattr(value, "codes", value) for value in values]
    codes = [value for value in codes if getattr(value, "dtype", None) == torch.uint8]
    held = sum(len(c.shard.local) if isinstance(c, Sharded) else c.numel() for c in codes)
    return full_state_dict(module), held


@pytest.mark.parametrize("package", ["bitsandbytes", "torchao"])
def test_8_bit_adamw_equals_ddp_and_resumes_anywhere(ranks, package, tmp_path):
    expected, whole = ranks(2, fit, package, "ddp", 2)[0]
    (found, held), (_, others) = ranks(2, fit, package, None, 2)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert held + others == whole == 2 * 5 * WIDTH**2 and max(held, others) < 0.6 * whole

    ours, theirs, plain = (tmp_path / f"{name}.ckpt" for name in ("ours", "theirs", "plain"))
    ranks(2, fit, package, None, 1, save_to=ours)
    ranks(2, fit, package, "ddp", 1, save_to=theirs)
    export(ours, plain, weights_only=False)
    resumes = [(2, None, ours), (4, None, ours), (2, None, theirs)]
    # Lightning itself cannot load torchao's state.
    for size, strategy, path in [*resumes, (2, None if package == "torchao" else "ddp", plain)]:
        resumed, held = ranks(size, fit, package, strategy, 2, ckpt_path=path)[0]
        torch.testing.assert_close(resumed, expected, rtol=0, atol=1e-5)
        assert strategy or held < 1.2 * whole / size
