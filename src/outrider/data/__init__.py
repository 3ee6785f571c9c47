"""Reading problems from files, and turning them into tokens."""
