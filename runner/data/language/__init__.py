"""Texts of several lengths: instructions, and tables of texts with their classes."""
