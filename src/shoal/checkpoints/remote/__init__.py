"""Models on the Hugging Face hub: their headers, their downloads and the local cache."""
