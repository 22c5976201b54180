"""Components of the learners that compare neighbouring actions: the CBP family, PMDMED and NeighborhoodWatch2."""
