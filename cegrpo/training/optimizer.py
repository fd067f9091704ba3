"""AdamW on float32 weights, whose moments are sharded as the weights are."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from flaxvlm.layers import cast, is_matrix, map_weights
from flaxvlm.model import LanguageModel
from flaxvlm.sharding import constrain


@dataclasses.dataclass(frozen=True)
class AdamW:
    b1: float = 0.9
    b2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0


class State(NamedTuple):
    """The weights and Adam's moments. What trains is float32, and what is frozen has no moments."""

    policy: LanguageModel
    adam: optax.ScaleByAdamState


def sharded(weights: LanguageModel) -> LanguageModel:
    """Lays out anything shaped like the weights as the weights are. Left to itself, XLA would replicate it."""
    return map_weights(lambda _, param: constrain(param[...], *param.axes), weights)


def zeros_like(policy: LanguageModel) -> LanguageModel:
    return sharded(jax.tree.map(lambda array: jnp.zeros(array.shape, jnp.float32), policy))


@functools.partial(jax.jit, donate_argnames="policy")
def start(policy: LanguageModel) -> State:
    adam = optax.ScaleByAdamState(jnp.zeros((), jnp.int32), zeros_like(policy), zeros_like(policy))
    return State(sharded(cast(policy, jnp.float32)), adam)


@functools.partial(jax.jit, static_argnames="optimizer", donate_argnames="state")
def update(
    state: State, gradients: LanguageModel, learning_rate: Array, optimizer: AdamW
) -> tuple[State, tuple[Array, Array]]:
    """The next state, and the norms of the gradient and the update. A non-finite gradient changes nothing."""
    norm = optax.tree.norm(gradients)
    gradients = optax.tree.scale(jnp.minimum(1, optimizer.max_grad_norm / norm), gradients)
    directions, adam = optax.scale_by_adam(optimizer.b1, optimizer.b2, optimizer.epsilon).update(gradients, state.adam)
    decay = map_weights(lambda _, p: optimizer.weight_decay * is_matrix(p) * p[...], state.policy)
    updates = optax.tree.scale(-learning_rate, optax.tree.add(directions, decay))
    policy, adam = optax.tree.where(jnp.isfinite(norm), State(optax.apply_updates(state.policy, updates), adam), state)
    state = State(sharded(policy), adam._replace(mu=sharded(adam.mu), nu=sharded(adam.nu)))
    return state, (norm, optax.tree.norm(updates))
