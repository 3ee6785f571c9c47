"""Which prompts get how many rollouts."""
