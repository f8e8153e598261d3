"""The data plane: it runs steps on a chain's stages, and transfers their weights. Nothing here imports Ray."""
