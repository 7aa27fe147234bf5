"""Calling the control plane."""

from paceline.services.client.client import Client
from paceline.services.client.connection import Unreachable

__all__ = ["Client", "Unreachable"]
