"""The back ends, the contract that they implement, and the sampling that they share."""
