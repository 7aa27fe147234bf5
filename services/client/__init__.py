"""Calling the control plane."""

from services.client.client import Client
from services.client.connection import Unreachable

__all__ = ["Client", "Unreachable"]
