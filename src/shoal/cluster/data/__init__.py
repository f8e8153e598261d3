"""The data plane: steps passing from stage to stage, and the transfer of weights."""
