"""What is wasteful in a program, where, at what cost, and what to change."""
