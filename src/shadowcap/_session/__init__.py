"""The sessions, which combine an engine with the adapters and the instrumentation."""
