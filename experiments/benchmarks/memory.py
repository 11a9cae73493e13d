"""The peak memory of a process that loads SmolLM2, compiles, and decodes 8 sequences."""

import resource

from experiments.benchmarks.cpu import JOBS, POOL_MIB, Ours

if __name__ == "__main__":
    ours, (_, job) = Ours(), JOBS["decode, 8 sequences"]
    ours.decode(**job)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    weights = ours.llm.stats().weight_bytes / 2**20
    print(f"decoding 8 sequences peaks at weights + pools + {peak - weights - POOL_MIB:.0f} MiB")
