"""A request, from its options and prompts to the chunks that its reader takes."""
