"""Tick and bar files: what they hold, and how each is loaded exactly once."""
