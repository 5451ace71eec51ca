"""Read a prepared dataset and apply its split."""
