"""The ledger of the built-in step from formulas alone, as array arithmetic over layouts."""
