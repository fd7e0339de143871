"""Requests and replies, whatever carries them."""
