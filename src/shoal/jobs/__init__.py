"""Jobs, which answer many rows and survive a crash: `shoal batch`, `Engine.batch`, and those that a server runs."""
