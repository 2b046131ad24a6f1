"""What does this chip, with this provider, take? The one home of the chips, their limits and encoding rules."""
