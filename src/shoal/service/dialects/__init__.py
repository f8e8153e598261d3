"""One module or package for each API. A dialect only translates to and from the engine's request."""
