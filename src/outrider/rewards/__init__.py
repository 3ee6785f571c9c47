"""The built-in verifiers and the user's reward functions."""
