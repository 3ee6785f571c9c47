"""Rewards and verdicts for responses."""
