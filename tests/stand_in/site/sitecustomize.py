"""Python runs this at its start, before torch can be imported."""

from tests.stand_in import cuda, cuda_only, nccl  # noqa: F401
