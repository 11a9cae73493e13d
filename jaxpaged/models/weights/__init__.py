"""How weights are read, encoded, sized and split over a mesh."""
