"""Finds how to shard a step that was written for one device.

jaxpr ─ analysis ─► Graph ─► Classes ─► Traffic ─ estimate, search ─► Plan ─ constraints ─► Sharding ─ steps ─► Program

Only `analysis`, `rules`, `rewriting` and `steps` import JAX. For a script, they run in its process.
"""
