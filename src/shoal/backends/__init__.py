"""Back ends, the contract that they keep, and the sampling that they share."""
