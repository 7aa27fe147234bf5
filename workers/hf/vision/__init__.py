"""The trainer and the rollout engines share this code for feeding images and video to a VLM."""
