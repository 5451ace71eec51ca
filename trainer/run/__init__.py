"""A run's directory: manifest, checkpoints and metrics."""
