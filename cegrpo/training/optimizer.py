"""The update: any optax transformation on float32 weights, with its state sharded as the weights are."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from flaxvlm.model import LanguageModel
from flaxvlm.params import cast, is_matrix, map_weights
from flaxvlm.sharding import constrain

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class AdamW:
    """The built-in `optimizer.function`. Its state is Adam's alone, which is what checkpoints hold."""

    b1: float = 0.9
    b2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0

    def __call__(self, learning_rate: Array) -> optax.GradientTransformation:
        adam = optax.scale_by_adam(self.b1, self.b2, self.epsilon)

        def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            directions, state = adam.update(gradients, state)
            decay = map_weights(lambda _, param: self.weight_decay * is_matrix(param) * param[...], params)
            return optax.tree.scale(-learning_rate, optax.tree.add(directions, decay)), state

        return optax.GradientTransformation(adam.init, update)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """`function` is given each step's learning rate, so the schedule follows from the step's number alone."""

    function: Callable[[Array], optax.GradientTransformation] = AdamW()
    max_grad_norm: float = 1.0


class TrainState(NamedTuple):
    """What trains is float32, and what is frozen has no optimizer state."""

    policy: LanguageModel
    optimizer: optax.OptState


def sharded(weights: T) -> T:
    """Lays out anything shaped like the weights as the weights are. Left to itself, XLA would replicate it."""
    return map_weights(lambda _, param: constrain(param[...], *param.axes), weights)


def zeros_like(policy: LanguageModel) -> LanguageModel:
    return sharded(jax.tree.map(lambda array: jnp.zeros(array.shape, jnp.float32), policy))


@functools.partial(jax.jit, static_argnames="optimizer", donate_argnames="policy")
def start(policy: LanguageModel, optimizer: Optimizer) -> TrainState:
    policy = cast(policy, jnp.float32)
    return sharded(TrainState(policy, optimizer.function(jnp.float32(0)).init(policy)))


@functools.partial(jax.jit, static_argnames="optimizer", donate_argnames="state")
def update(
    state: TrainState, gradients: LanguageModel, learning_rate: Array, optimizer: Optimizer
) -> tuple[TrainState, tuple[Array, Array]]:
    """The next state, and the norms of the gradient and the update. A non-finite gradient changes nothing."""
    norm = optax.tree.norm(gradients)
    gradients = optax.tree.scale(jnp.minimum(1, optimizer.max_grad_norm / norm), gradients)
    updates, optimizer_state = optimizer.function(learning_rate).update(gradients, state.optimizer, state.policy)
    new = TrainState(optax.apply_updates(state.policy, updates), optimizer_state)
    return sharded(optax.tree.where(jnp.isfinite(norm), new, state)), (norm, optax.tree.norm(updates))
