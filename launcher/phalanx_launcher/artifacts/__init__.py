"""Model and adapter files: from the Hub, S3 or a directory, and up to S3."""
