"""The API of Google's JetStream."""
