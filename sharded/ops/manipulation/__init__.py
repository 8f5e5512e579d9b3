"""Functions that pad, rearrange or repack an array's elements."""
