"""Runs the policy's code in confined processes. Private."""

from cegrpo.tasks.sandbox.pool import Sandbox
from cegrpo.tasks.sandbox.program import SandboxError

__all__ = ["Sandbox", "SandboxError"]
