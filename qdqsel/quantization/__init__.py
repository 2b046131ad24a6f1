"""Choosing a recipe: lower in float, calibrate, insert Q/DQ, and promote what needs it."""
