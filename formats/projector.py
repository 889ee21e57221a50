"""Names in a projector's file that both its writer and its proof need."""

SEES, HEARS = "clip.has_vision_encoder", "clip.has_audio_encoder"
# libmtmd puts these rows around each 30 seconds of sound, in the projectors that have them.
BEFORE_SOUND, AFTER_SOUND = "v.boi", "v.eoi"
