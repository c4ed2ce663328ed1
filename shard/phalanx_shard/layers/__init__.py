"""The tensor-parallel layers that models are built from. Each slices its own weights and runs its own collectives."""
