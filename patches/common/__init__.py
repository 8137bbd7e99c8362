"""What the patches share, and what depends on no host."""
