"""The MLflow client and model registry."""
