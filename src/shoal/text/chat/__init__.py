"""Renders a conversation to a prompt, and constrains and parses the reply in the model's own format."""
