"""Loads a user's application with all live I/O blocked, and replays recorded runs in it."""
