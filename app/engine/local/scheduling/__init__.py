"""What each step computes: admission, fairness, blocks and state slots. No tensors."""
