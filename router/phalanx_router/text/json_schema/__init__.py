"""Compiles JSON schemas to Lark rules. Every text that the rules allow fits the schema, or the schema is refused.

llguidance's own compiler refuses much of what pydantic and zod write, and does not say where the fault is.
"""
