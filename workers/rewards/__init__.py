"""Reward functions: built in, or loaded from a user's file."""
