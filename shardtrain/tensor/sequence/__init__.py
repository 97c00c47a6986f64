"""Activations of which a rank holds only its share of the positions."""
