# For comparison: a whole copy of the model on every rank.
_target_: lightning.pytorch.strategies.DDPStrategy
