"""From a user's file to questions."""
