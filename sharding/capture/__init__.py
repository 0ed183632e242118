"""Runs a user's script on simulated devices, and captures the programs that it compiles."""
