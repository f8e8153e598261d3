"""How a model writes reasoning and tool calls: detected from its chat template, parsed, and enforced."""
