"""Guesses a reply's next tokens, and verifies them in one step. No reply changes."""
