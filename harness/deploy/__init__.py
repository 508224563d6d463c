"""Turn a recipe into Kubernetes manifests or a Slurm script. The text is returned, and warnings go to stderr."""
