"""The options that commands share. Each is declared once, and is both a flag and a keyword."""
