"""Outrider's methods and evaluation from inside other trainers. See docs/integrations.md."""
