"""The data plane: a step's way from stage to stage, and the transfer of weights."""
