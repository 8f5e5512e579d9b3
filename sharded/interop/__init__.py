"""How other libraries see a sharded array: NumPy's protocols, the Array API standard, and pickle."""
