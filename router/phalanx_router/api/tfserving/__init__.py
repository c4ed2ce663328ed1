"""TensorFlow Serving's gRPC and REST APIs, for the tensor models."""
