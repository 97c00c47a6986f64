"""Predicts the time of a step on a GPU, from the work that the capacity stage has traced."""
