"""One folder for each way to parallelise. None imports another: the engine combines them."""
