"""torch's context parallelism, a ring of keys and values, on the CPU's attention kernel.

Its `context_parallel` knows only CUDA's kernels, so this calls the same ring itself.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.tensor.experimental._context_parallel import _attention as ring

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_POSITIONS = 2


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        results = ring._templated_ring_attention(
            dist.group.WORLD, _POSITIONS, _FORWARD, *inputs, is_causal=True
        )
        ctx.save_for_backward(*inputs, *results)
        return results[0]

    @staticmethod
    def backward(ctx, gradient):
        given = dist.group.WORLD, _POSITIONS, _BACKWARD, gradient, "grad_out", *ctx.saved_tensors
        return ring._templated_ring_attention_backward(*given, is_causal=True, dropout_p=0.0)


def _attend(module, query, key, value, mask, **options):
    return _Ring.apply(query, key, value).transpose(1, 2), None


transformers.AttentionInterface.register("ring", _attend)


def loss_in_a_ring(net, ids):
    """This rank's share, times the ranks. It takes an early and a late piece, to balance them."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    pieces = torch.arange(ids.shape[1]).chunk(2 * ranks)
    own = torch.cat([pieces[rank], pieces[-1 - rank]])
    targets = F.pad(ids[:, 1:], (0, 1), value=-100)
    logits = net(input_ids=ids[:, own], position_ids=own[None]).logits
    total = F.cross_entropy(logits.flatten(0, 1), targets[:, own].flatten(), reduction="sum")
    return total * ranks / ids[:, 1:].numel()
