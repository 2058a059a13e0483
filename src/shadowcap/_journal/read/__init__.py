"""Reads and validates journal files, segments and capture directories."""
