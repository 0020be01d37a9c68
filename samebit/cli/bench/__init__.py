"""`samebit bench`: the same workloads against any servers that have OpenAI's /v1/completions."""
