"""From the last stage's rows to tokens, log probabilities and embeddings."""
