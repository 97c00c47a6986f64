"""Tensor parallelism: peers along `tensor` compute one batch, each on its slices of weights."""
