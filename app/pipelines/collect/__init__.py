"""A dataset into a state store: answers generated and graded, or labelled text embedded."""
