"""The checks of `doctor`, and the runner that executes each in a subprocess."""
