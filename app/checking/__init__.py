"""What check mode learns: which tokens of another model's answer are unsupported, and whether the answer is right."""
