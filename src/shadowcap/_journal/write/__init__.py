"""Queues events, writes them to journal files, and rewrites existing files."""
