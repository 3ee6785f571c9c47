"""SvS: Self-play with Variational problem Synthesis (arXiv 2508.14029)."""
