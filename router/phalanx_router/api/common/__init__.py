"""What the protocols share: their descriptor, HTTP and gRPC plumbing, body fields and tensor codecs."""
