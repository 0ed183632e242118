"""From a question to ranked layouts, and those in tables, in JSON and in words."""
