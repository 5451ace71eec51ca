"""Models, their shared layers, and loss functions."""
