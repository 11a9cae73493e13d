"""Where a model runs: in this process, or in one for each GPU or node of a Ray cluster."""
