"""Load training windows from a dataset."""
