"""From files and built-in tasks to tokenised problems."""
