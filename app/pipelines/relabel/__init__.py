"""A store with other labels, from a file or from another grading. It needs no model."""
