"""Lossy block compression, and arithmetic on its result.

The scheme is that of PyBlaz (Agarwal, Dam, Sadayappan, Gopalakrishnan, Ben Khalifa and Martel,
SC-W 2023).
"""
