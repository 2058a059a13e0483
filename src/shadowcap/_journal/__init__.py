"""Journal storage: the file format, the ring buffer, writers, readers and capture segments."""
