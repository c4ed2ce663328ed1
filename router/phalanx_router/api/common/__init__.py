"""What the protocols share: HTTP and gRPC plumbing, request bodies and tensor codecs."""
