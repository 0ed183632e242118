"""Runs a script so that the kernel keeps it from changing files, signalling other processes or using the network.

`supervisor` picks the first way that the system offers: `namespaces`, then `landlock` or macOS's sandbox.
`redirect` lets Python's own file calls succeed where the kernel refuses them. Safety never rests on it.
"""
