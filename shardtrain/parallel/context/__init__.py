"""Context parallelism: peers along `context` compute different positions of one batch."""
