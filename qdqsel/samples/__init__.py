"""Samples: reading the user's, making them up, stressing them and splitting them into sets."""
