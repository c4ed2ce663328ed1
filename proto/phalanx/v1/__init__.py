"""The public gRPC contract, package `phalanx.v1`, and its generated stubs."""
