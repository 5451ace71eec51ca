"""The command line, the Python API, the HTML report and the diagnostics."""
