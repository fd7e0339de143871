"""The client of a vLLM server that runs our plugin."""
