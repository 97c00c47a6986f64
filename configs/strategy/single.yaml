# For comparison: one process on one device, whatever trainer.devices says.
_target_: lightning.pytorch.strategies.SingleDeviceStrategy
