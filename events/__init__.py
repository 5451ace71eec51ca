"""Read a log, prepare and split it, and stream its batches."""
