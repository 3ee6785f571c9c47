"""Loading the user's rewards and methods, and noticing when their code has changed."""
