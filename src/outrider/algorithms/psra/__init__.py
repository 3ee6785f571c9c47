"""PSRA: Problem–Strategy Rollout Allocation (arXiv 2609.33085), with formulas of our own."""
