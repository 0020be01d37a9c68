"""From token ids to bytes and text. All three processes use this, so they agree on what a token spells."""
