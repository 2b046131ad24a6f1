"""Does the result still do the user's job? The samples, the accuracy rules, the gates and finding a fault."""
