"""Ways to run one step of a model."""
