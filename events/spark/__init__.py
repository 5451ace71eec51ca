"""The Spark engine for dataset preparation."""
