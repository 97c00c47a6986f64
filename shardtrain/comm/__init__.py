"""The mesh and its collectives, real and simulated."""
