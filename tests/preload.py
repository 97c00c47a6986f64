"""Imported once by the process that test ranks are forked from."""

import gc
import logging
import warnings

import pytest  # noqa: F401
import torch.distributed.checkpoint  # noqa: F401
import transformers.modeling_utils  # noqa: F401

import shardtrain  # noqa: F401

for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")
gc.freeze()  # or each rank's collections would walk, and so copy, all that is imported
