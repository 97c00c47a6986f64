"""Units, tensor-parallel styles, initialisation and optimizers."""
