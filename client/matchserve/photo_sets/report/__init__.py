"""What a run achieved: which pairs hold up, how they connect the photos, and what to try about the rest."""
