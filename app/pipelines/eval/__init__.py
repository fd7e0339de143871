"""lm-eval's tasks, with their states kept."""
