"""Phalanx's own gRPC API, `phalanx.v1`."""
