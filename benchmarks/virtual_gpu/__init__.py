"""How quick and how accurate the virtual GPU is."""
