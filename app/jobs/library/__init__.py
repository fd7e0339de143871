"""What a data directory holds: files, state stores and verifiers."""
