"""HTTP. Each dialect only translates, to one request type and from one chunk stream."""
