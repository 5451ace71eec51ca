"""The promotion gate and model aliases."""
