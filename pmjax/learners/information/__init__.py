"""Components of information-directed sampling: the regression model of a game, and the estimate of θ."""
