"""Finds secrets in payloads and replaces them with placeholders."""
