"""The interactive page: its writer, and the scripts and styles that go into it."""
