"""State stores into a verifier that the server can use, and its report."""
