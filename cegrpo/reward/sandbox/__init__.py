"""Runs the policy's code in confined processes. Private."""

from cegrpo.reward.sandbox.pool import Sandbox
from cegrpo.reward.sandbox.program import SandboxError

__all__ = ["Sandbox", "SandboxError"]
