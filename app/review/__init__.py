"""From recorded decisions and a few labels to a certified level, and the audit that watches it."""
