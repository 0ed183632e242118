"""The built-in prefill and decode steps, and the ledgers of their compiled programs."""
