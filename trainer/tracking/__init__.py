"""Synchronize runs to MLflow."""
