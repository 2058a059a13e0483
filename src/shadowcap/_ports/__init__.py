"""Proxies, port classes, handles, entry points, and the serialization of arguments."""
