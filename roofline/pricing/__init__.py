"""From a ledger to seconds on a cluster. One code path serves formulas and compiled programs."""
