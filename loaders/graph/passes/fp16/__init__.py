"""Mixed precision: converting float32 to float16, and deciding which nodes must stay in float32."""
