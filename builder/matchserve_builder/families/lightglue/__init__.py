"""LightGlue, a matcher. Its presets are in the folders of the extractors that it was trained with."""
