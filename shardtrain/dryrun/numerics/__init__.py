"""Stage 3: the sharded job and the unsharded one, step by step, with every rank in one process."""
