"""From flags, environment variables and container conventions to typed settings."""
