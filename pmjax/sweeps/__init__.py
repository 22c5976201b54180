"""Studies of games × learners × environments × grids × seeds, divided into units of work that resume after a crash."""
