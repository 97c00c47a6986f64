"""Pipeline parallelism: every stage runs the whole step, and computes only its own part."""
