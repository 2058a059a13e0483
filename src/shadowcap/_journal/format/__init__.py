"""The binary layout of frames, events and payloads, as specified in docs/format.md."""
