"""Serializes values to msgpack, rebuilds them, and compares them by canonical form."""
