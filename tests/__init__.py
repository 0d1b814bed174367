"""Settings that make the tests cheaper. They are here so that they hold before anything imports torch."""

import gc
import os
import sys

# By default the collector walks torch's and Transformers' millions of objects again and again as they are imported.
gc.set_threshold(50_000, 20)
# Ranks outnumber the cores. If a thread that wakes up preempts one that holds a lock, gloo spins on that lock.
# All threads and processes that start from here on inherit this policy.
if sys.platform == "linux":
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
