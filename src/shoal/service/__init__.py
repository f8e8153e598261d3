"""The models of one server, and what callers can ask of them. It knows no transport: bodies in, events out."""
