"""Models behind OpenAI-compatible URLs, which the operator names and requests and jobs call by that name."""
