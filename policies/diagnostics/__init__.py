"""Ways to see what a policy does."""
