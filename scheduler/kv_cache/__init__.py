"""The bookkeeping of KV pages: who holds each, and which prefixes they spell."""
