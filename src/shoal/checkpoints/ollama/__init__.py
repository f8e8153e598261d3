"""The models that Ollama has downloaded. Shoal only reads them."""
