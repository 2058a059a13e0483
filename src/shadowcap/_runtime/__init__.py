"""The call context, runs and branches, the patch registry, and the `Engine` interface."""
