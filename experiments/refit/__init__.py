"""Refits the constants in roofline/data to published measurements. It is not in the wheel."""
