"""Finds how to shard a step that was written for one device.

step ─ analysis ─► Graph ─ classes ─► Classes ─ estimate, search ─► Plan ─ constraints ─► Sharding
                                                    Template + Sharding ─► Program, compiled in a worker
"""
