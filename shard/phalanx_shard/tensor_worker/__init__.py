"""The worker process of one version of a tensor model. It imports only the library that its format needs."""
