"""One module or package per protocol. Each only translates to and from the types in `requests`."""
