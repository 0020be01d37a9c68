"""samebit: an LLM server where the same request gives the same bits.

The public surface is the `launch_server` command with its flags, and the HTTP routes. Modules whose names begin with
an underscore are private, and may change in any release.
"""
