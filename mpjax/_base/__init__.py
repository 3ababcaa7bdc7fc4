"""Dtypes, devices, tree paths and the policy: what every other layer shares."""
