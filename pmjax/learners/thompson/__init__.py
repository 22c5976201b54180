"""Components of the Thompson samplers, TSPM and BPMTS."""
