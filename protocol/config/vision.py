"""The `vision` section of a job."""

from pydantic import Field

from paceline.protocol.config.spec import Spec


class VisionSpec(Spec):
    max_pixels: int | None = Field(None, ge=32 * 32, le=2**26)
    """A larger image, or frame of a video, is scaled down. Unset, the model's own processor decides. SmolVLM
    takes at least one tile. The export's processor keeps this for images."""
    fps: float = Field(2.0, gt=0, le=240)
    """Frames taken from each second of a video, and the rate of one that is given as frames."""
    max_frames: int = Field(32, ge=2, le=1024)
    """A longer video gives this many, evenly spread. Their number is even."""
    allow_remote: bool = False
    """Fetch the http and https addresses that rows name."""
    train_tower: bool | None = None
    """Train the VLM's vision encoder and its projector. Unset, they are trained, except under LoRA, which
    adapts the language model alone."""
