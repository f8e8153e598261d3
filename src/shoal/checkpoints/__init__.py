"""A model's files: finding them on the hub or in Ollama's store, and reading safetensors and GGUF."""
