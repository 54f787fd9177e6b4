"""Reads and validates cases, gives their flags the meaning of their date, and shrinks their models."""
