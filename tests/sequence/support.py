"""Layouts that split positions, and batches with padding and odd lengths."""

import torch

from tests import models

CONTEXT = {"mesh": {"context": 2}}
SEQUENCE = {"mesh": {"tensor": 2}, "sequence_parallel": True}
CHUNKED = {"chunked_loss": True}
SELECTIVE = {"activation_checkpointing": True, "selective_checkpointing": True}
WIDE = {"initializer_range": 0.2}  # so that gradients move every weight


def padded_tokens():
    """Of another length each time, which two ranks may not divide."""
    ids = torch.randint(3, models.VOCABULARY, (2, int(torch.randint(5, 9, ()))))
    ids[0, -1] = 0
    return ids


def masked_loss(net, ids):
    labels = ids.masked_fill(ids == 0, -100)
    return net(input_ids=ids, attention_mask=ids != 0, labels=labels).loss
