"""The public ports: HTTP and gRPC listeners, TLS and API keys."""
