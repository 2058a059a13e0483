"""The engine of `replay()`: call matching, scheduling and fidelity checks."""
