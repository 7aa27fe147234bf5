"""Advantage functions and losses, one file per algorithm."""
