"""A file of questions, answered."""
