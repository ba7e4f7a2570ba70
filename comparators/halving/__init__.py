"""Choosing by measurement what stays in float32."""
