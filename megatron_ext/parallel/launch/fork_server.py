"""Imported by the fork server alone, which holds the stop signals back for as long as it lives.

The calling program may start processes of its own from that server, and they must not inherit that.
"""

import os

from megatron_ext.util import signals

os.register_at_fork(after_in_child=signals.release)
