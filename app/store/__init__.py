"""The state store: answers, their labels and their states."""
