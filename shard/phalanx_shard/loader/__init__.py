"""The model loader: from a checkpoint's config and weights to a rank that can run steps."""
