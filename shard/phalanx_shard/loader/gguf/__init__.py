"""Reads weights from GGUF files, by the index that the launcher has made of their headers."""
