"""Commands that act on a project folder."""
