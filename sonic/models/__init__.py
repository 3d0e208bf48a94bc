"""Whole models: describing, verifying, rewriting and saving them."""
