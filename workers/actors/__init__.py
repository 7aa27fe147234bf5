"""The thin shells that Ray runs, one class per role."""

import gc
import os

from workers.importing import IN_ACTOR

if os.environ.pop(IN_ACTOR, None):  # Ray imports an actor's module before it runs any code of ours.
    gc.disable()
