"""Measuring pass@k, and comparing two measurements."""
