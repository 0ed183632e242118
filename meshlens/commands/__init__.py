"""One module or package for each command, with its options, solver, result and view."""
