"""Expert parallelism: experts stay on their ranks, and tokens travel to them."""
