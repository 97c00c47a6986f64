"""The models and data that recipes use."""
