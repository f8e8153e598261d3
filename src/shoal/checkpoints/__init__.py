"""Where weights come from: hub downloads, safetensors, GGUF and their block formats."""
