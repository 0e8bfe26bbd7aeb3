ops: [rmsnorm, silu_and_mul, rope]
