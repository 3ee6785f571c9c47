"""`outrider study`: comparing methods at an equal token budget and at an equal pass@1."""
