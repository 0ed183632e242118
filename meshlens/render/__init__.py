"""Draws views in the terminal, in a notebook, as a page, as a plot and as a trace."""
