"""Quantizes a matrix with each format's own library, and decodes it again with that library.

The golden vectors and `test/interop` both take their expected values from here.
"""
