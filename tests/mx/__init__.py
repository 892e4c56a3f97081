"""MX quantization, byte for byte."""
