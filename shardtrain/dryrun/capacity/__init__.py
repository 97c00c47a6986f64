"""Stage 2: one rank of the full-size job, on tensors that take no memory."""
