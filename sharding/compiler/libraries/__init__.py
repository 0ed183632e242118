"""Stand-ins for the kernel libraries that need a real accelerator, one file for each."""
