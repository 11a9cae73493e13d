"""Runs every ablation."""

import sys

from experiments.ablations import layout, policy, policy_cost, release, reuse
from experiments.ablations.cli import main

ABLATIONS = [module.ABLATION for module in (release, layout, policy, policy_cost, reuse)]

if __name__ == "__main__":
    sys.exit(main(*ABLATIONS))
