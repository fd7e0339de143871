"""From a state back to text."""
