"""Exchanges: their messages, and the consumer that takes those off the wire."""
