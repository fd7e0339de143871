"""Deciding on a question's answers, and what that can promise."""
