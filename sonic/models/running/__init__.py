"""`sonic run --model`: checks and times what the plan of a model prices."""
