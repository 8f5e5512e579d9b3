"""The compiled tier: SIMD loops generated as LLVM IR. LLVM itself is loaded when the first one runs."""
