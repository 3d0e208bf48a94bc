"""What a rewritten layer is made of."""
