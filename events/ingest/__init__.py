"""Read and validate event logs in every supported format."""
