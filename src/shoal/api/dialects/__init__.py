"""One module or package for each HTTP API. A dialect only translates to and from the engine's request."""
