"""Direct connections between a cluster's machines, which carry each step's data past Ray."""
