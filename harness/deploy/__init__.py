"""Turn a recipe into Kubernetes manifests or a Slurm script. The text is returned, and warnings go to stderr."""

from harness.deploy.kubernetes import kubernetes_manifests
from harness.deploy.slurm import slurm_script

__all__ = ["kubernetes_manifests", "slurm_script"]
