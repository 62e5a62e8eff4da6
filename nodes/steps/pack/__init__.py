"""From documents to rows.

A packed row's fields are "input_ids", "pieces" (the length of each document or part of one in it) and, where the
documents have them, "loss" and "extras" (one for each piece).
"""
