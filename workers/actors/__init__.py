"""Ray runs these thin shells, one class per role."""

import gc
import os
import signal

from paceline.workers.runtime.importing import IN_ACTOR

if _role := os.environ.pop(IN_ACTOR, None):  # Ray imports an actor's module before it runs any code of ours.
    gc.disable()
    # A private cluster's processes block SIGTERM, so that the trained roles can still save after one. The
    # others start processes of their own, and must be able to end them.
    if _role not in ("trainer", "critic"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
