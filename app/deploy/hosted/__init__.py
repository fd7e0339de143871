"""Runs the handler on a host that has packages of its own. What the host imports needs only the standard library."""

from .handler import HostedHandler

__all__ = ["HostedHandler"]
