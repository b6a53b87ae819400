"""What a head or an edge does: roles, decomposed attention, attribution, weight circuits."""
