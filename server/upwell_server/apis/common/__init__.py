"""What every API dialect is made of."""
