"""Quantisation to fp8, and matmuls on 8-bit operands and packed weights."""
