"""samebit: an LLM server where the same request gives the same bits.

The public surface is the `launch_server` command with its flags, and the HTTP routes. Modules whose names begin with
an underscore are private, and may change in any release.
"""

import pkgutil

# Run from a checkout's root, Python finds this folder before the installed package, which alone has the subpackages.
__path__ = pkgutil.extend_path(__path__, __name__)
