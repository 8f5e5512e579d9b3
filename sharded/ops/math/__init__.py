"""Products, differences, convolution and comparison of whole arrays."""
