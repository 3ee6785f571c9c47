"""Multi-turn episodes: tools, environments, and the turns that the model takes with them."""
