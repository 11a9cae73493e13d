"""What users call: ``LLM``, ``Context``, their outputs, and the checks of their arguments."""
