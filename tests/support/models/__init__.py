"""Custom models and reference implementations for tests."""
