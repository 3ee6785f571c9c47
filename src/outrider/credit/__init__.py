"""From graded groups to advantages."""
