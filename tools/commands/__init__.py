"""One function per command, which is also the Python API. Each builds options and calls a lower package."""
