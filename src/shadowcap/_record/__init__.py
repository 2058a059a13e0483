"""The engines of `record()` and `capture()`."""
