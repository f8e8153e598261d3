"""From a request's pictures to pixels for the vision tower, and to placeholder tokens in the prompt."""
