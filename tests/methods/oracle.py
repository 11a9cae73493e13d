"""Compression, transforms and Quest by their definitions: NumPy, dense, one token at a time.

It stands in for `kv` in one pass of the model. A dropped token is masked, and nothing is packed.
"""

import dataclasses
import inspect

import jax.numpy as jnp
import numpy as np

import jaxpaged as jp
from tests.support import tiny

PADDED = 64  # The model runs op by op, so lengths are rounded up to share their programs.


def top(scores, count):
    """The highest along the last axis; of equal ones, the first."""
    return np.argsort(np.argsort(-scores, axis=-1, kind="stable"), axis=-1) < count


def delta_update(state, q, k, v, log_decay, beta):
    """The gated delta rule for one token, as its paper writes it."""
    outputs, state = [], state.copy()
    for head in range(len(v)):
        query, key = (x[head * len(x) // len(v)] for x in (q, k))
        forget = np.exp(log_decay[head]) * (np.eye(len(key)) - beta[head] * np.outer(key, key))
        state[head] = forget @ state[head] + beta[head] * np.outer(key, v[head])
        outputs.append(query @ state[head])
    return state, np.stack(outputs)


def softmax(logits, visible, sinks=None):
    logits = np.where(visible, logits, -np.inf)
    if sinks is not None:  # One more key for each head, which has no value.
        column = np.resize(sinks, logits.shape[:2]).reshape(
            *logits.shape[:2], *[1] * (logits.ndim - 2)
        )
        wider = np.concatenate([logits, column + np.zeros_like(logits[..., :1])], axis=-1)
        return softmax(wider, True)[..., :-1]
    weights = np.exp(logits - np.maximum(logits.max(-1, keepdims=True), -1e30))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


class Layer:
    """One layer's cache. Each array has a place for every token, held or not."""

    def __init__(self, spec, size, scale):
        self.spec, self.scale, self.length, self.offset = spec, scale, 0, 0
        self.keys, self.values = np.zeros((2, spec.kv_heads, size, spec.head_dim))
        self.queries = np.zeros((spec.kv_heads, spec.q_heads // spec.kv_heads, size, spec.head_dim))
        self.held = np.zeros((spec.kv_heads, size), bool)
        self.rotations, self.totals = np.zeros((2, spec.kv_heads, size))
        self.plain_queries, self.hidden, self.projection = np.zeros_like(self.queries), None, None
        self.sinks = None
        self.views = []  # What each position saw, for the layers that share this one's KV.

    def rotate(self, x, positions, magnitude=1.0):
        if self.spec.rope is None:
            return x
        turned = len(self.spec.rope.frequencies)
        real, imaginary = np.split(x, 2, axis=-1)
        z = real + 1j * imaginary
        angles = np.asarray(positions)[..., None] * np.array(self.spec.rope.frequencies)
        z[..., :turned] *= magnitude * np.exp(1j * angles)
        return np.concatenate([z.real, z.imag], axis=-1)

    def weights(self, last):
        """[kv_heads, group, last, size]: of the last queries, over what is held now."""
        at = np.arange(max(self.length - last, 0), self.length)
        logits = np.einsum("hgqd,hkd->hgqk", self.queries[:, :, at], self.keys) * self.scale
        earlier = np.arange(self.held.shape[1]) <= at[:, None]
        return softmax(logits, self.held[:, None, None] & earlier, self.sinks)

    def scores(self, score):
        positions = np.broadcast_to(np.arange(self.held.shape[1]), self.held.shape)
        norms, stay = np.linalg.norm(self.keys, axis=2), 0
        match type(score).__name__:
            case "KeyNorm":
                scores = -norms
            case "KeyDiff":
                units = self.keys / np.maximum(norms, 1e-30)[..., None] * self.held[..., None]
                scores = -np.einsum("hkd,hd->hk", units, units.sum(axis=1))
                scores /= np.linalg.norm(units.sum(axis=1), axis=1)[:, None]
            case "Streaming":
                scores = np.where(positions < score.sinks, np.inf, positions - self.length)
            case "TOVA":
                scores, stay = self.weights(1).mean(axis=(0, 1, 2)) + 0 * positions, 1
            case "SnapKV":
                stay = score.window
                weights = self.weights(stay).mean(axis=(1, 2)) * (positions < self.length - stay)
                scores = np.zeros_like(weights)
                for row, held, own in zip(scores, self.held, weights, strict=True):
                    if held.any():
                        row[held] = np.convolve(own[held], np.ones(score.kernel), "same")
            case "Observed":
                scores = self.totals / np.maximum(self.length - positions, 1)
            case "H2O":
                scores, stay = self.totals, score.recent
            case "ExpectedAttention":
                scores = np.where(positions < score.sinks, np.inf, self._expected(score, positions))
            case _:  # A test's own score brings its definition.
                scores = score.by_definition(self)
        return np.where(positions >= self.length - stay, np.inf, scores)

    def _expected(self, score, positions):
        magnitude, dim = self.spec.rope.magnitude if self.spec.rope else 1, self.spec.head_dim
        coming = self.length - self.offset + np.arange(score.future)
        turn = np.mean([self.rotate(np.eye(dim), np.full(dim, x), magnitude) for x in coming], 0)
        queries = self.plain_queries[:, :, score.sinks : self.length] @ turn * self.scale
        if not queries.size:
            return 0
        logits = np.einsum("hgqd,hkd->hgqk", queries, self.keys)
        competes = self.held & (positions >= score.sinks)
        weights = softmax(logits.mean(axis=2) + logits.var(axis=2) / 2, competes[:, None])
        return (weights.mean(axis=1) + score.epsilon) * np.linalg.norm(self.values, axis=2)

    def projected_norms(self, order):
        """[kv_heads, group, size]: of what each value would add to the residual stream."""
        by_group = self.projection.reshape(len(self.keys), -1, *self.projection.shape[1:])
        return np.linalg.norm(self.values[:, None] @ by_group, order, axis=3)

    def keep(self, mask):
        wide = np.zeros_like(self.held)
        wide[:, : mask.shape[1]] = mask[: len(wide), : wide.shape[1]]
        self.held = self.held & wide

    def chosen(self, index, policy):
        """What a `TopTokens` gives this layer for sure, and how many more it puts at stake."""
        budget = policy.budget[index] if isinstance(policy.budget, tuple) else policy.budget
        each = budget if isinstance(budget, tuple) else [budget] * len(self.keys)
        least = max(getattr(policy.score, "always_keeps", 0), 1)
        counts = [
            max(int(x * self.length), least) if isinstance(x, float) else x or 0 for x in each
        ]
        counts = np.minimum(counts, self.held.sum(axis=1).max())
        scores = np.where(self.held, self.scores(policy.score), -np.inf)
        shares = (counts * policy.head_share).astype(int)
        sure = (top(scores, shares[:, None]) | np.equal(each, None)[:, None]) & self.held
        of_layer = max(int(counts.sum() * policy.layer_share), shares.sum())
        more = top(np.where(sure, -np.inf, scores).ravel(), of_layer - shares.sum())
        return sure | more.reshape(sure.shape) & self.held, counts.sum() - of_layer

    def compress(self, index, policy, others_drop=False):
        if isinstance(policy, jp.Threshold):
            is_recent = np.arange(self.held.shape[1]) >= self.length - policy.recent
            return self.keep((self.scores(policy.score) >= policy.minimum) | is_recent)
        sure, _ = self.chosen(index, policy)
        drops_any, self.held = (sure != self.held).any(), sure
        if policy.rerotate and (drops_any or others_drop):
            most = sure.sum(axis=1).max()
            moved = most - sure[:, ::-1].cumsum(axis=1)[:, ::-1]
            self.keys = self.rotate(self.keys, moved - self.rotations)
            self.queries = self.rotate(self.queries, self.offset - (self.length - most))
            self.rotations, self.offset = moved.astype(float), self.length - most

    def transform(self, index, function):
        """For functions that treat each token alone."""
        new = function(index, *(x.swapaxes(0, 1) for x in (self.keys, self.values)))
        self.keys, self.values = (np.array(x, float).swapaxes(0, 1) for x in new)


@dataclasses.dataclass
class Oracle:
    spec: jp.KVSpec
    length: int
    edits: list  # Of (length, method, mask or function), in order.
    quest: tuple | None  # A `Quest`, and the length of the prompt.
    store: object = np.float32  # What the pools round to: a dtype, or a function that rounds.
    query: np.dtype = np.float32  # What the kernels round queries to.
    page_size: int = 16
    layers: dict = dataclasses.field(default_factory=dict)

    def attend(self, index, q, k=None, v=None, *, scale=None, q_norm=None, k_norm=None, **options):
        spec, eps = self.spec.layers[index], options.get("eps", 1e-6)
        magnitude = spec.rope.magnitude if spec.rope else 1.0

        def normed(x, weight):
            x = np.asarray(x, float)
            if weight is None:
                return x
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * np.asarray(weight)

        if k is not None:
            self.layers[index] = Layer(spec, len(q), scale or spec.head_dim**-0.5)
            v = normed(k if v is None else v, 1.0 if options.get("v_norm") else None)
            k, self.layers[index].sinks = normed(k, k_norm), options.get("sinks")
            if options.get("hidden") is not None:
                self.layers[index].hidden = np.float64(options["hidden"])
                self.layers[index].projection = np.float64(options["output_projection"]())
        layer, q = self.layers[self.spec.owner(index)], normed(q, q_norm)
        out = np.zeros_like(q)
        for t in range(self.length):
            if k is not None:
                layer.keys[:, t] = self.stored(layer.rotate(k[t], t - layer.offset, magnitude))
                layer.values[:, t], layer.held[:, t] = self.stored(v[t]), True
                layer.rotations[:, t], layer.length = t - layer.offset, t + 1
                layer.held[:, : max(t + 1 - (spec.window or t + 1), 0)] = False
                layer.views.append((layer.keys, layer.values, layer.held.copy(), layer.offset))
            keys, values, held, offset = layer.views[t]
            query = layer.rotate(q[t], t - offset, magnitude).reshape(len(keys), -1, spec.head_dim)
            query = query.astype(self.query).astype(float)
            visible = held & self._pages_read(index, t, query, keys)
            weights = softmax(
                query @ keys.swapaxes(1, 2) * layer.scale, visible[:, None], layer.sinks
            )
            out[t] = (weights @ values).reshape(-1, spec.head_dim)
            if k is not None:
                layer.queries[:, :, t] = query
                layer.plain_queries[:, :, t] = q[t].reshape(query.shape)
                layer.totals += weights.mean(axis=1)
                self._edit(index, layer)
        return jnp.asarray(out, jnp.float32), self

    def attend_latent(self, index, q, q_rotated, latent, k_rotated, *, scale, **_):
        """As one KV head, with the rotated part's halves in front of the latent's."""

        def joined(rotated, rest):
            halves = zip(np.split(rotated, 2, axis=-1), np.split(rest, 2, axis=-1), strict=True)
            return np.concatenate([x for pair in halves for x in pair], axis=-1)

        values = joined(0 * k_rotated, latent)[:, None]
        keys = joined(k_rotated, latent)[:, None]
        out, _ = self.attend(index, joined(q_rotated, q), keys, values, scale=scale)
        is_latent = joined(np.zeros(k_rotated.shape[1]), np.ones(latent.shape[1])) == 1
        return out[..., is_latent], self

    def convolve(self, index, name, x, weight):
        x, weight = np.asarray(x, float), np.asarray(weight, float)
        out = [
            np.convolve(own, taps[::-1])[: len(x)] for own, taps in zip(x.T, weight, strict=True)
        ]
        return jnp.asarray(np.transpose(out), jnp.float32), self

    def delta_rule(self, index, name, *inputs):
        state, out = np.zeros(self.spec.states[index][name].shape), []
        for token in zip(*(np.asarray(x, float) for x in inputs), strict=True):
            state, own = delta_update(state, *token)
            out.append(own)
        return jnp.asarray(np.stack(out), jnp.float32), self

    def _edit(self, index, layer):
        for change in [change for length, change in self.edits if length == layer.length]:
            if callable(change) or isinstance(change, jp.Transform):
                layer.transform(index, getattr(change, "function", change))
            elif layer.spec.window is None and isinstance(change, np.ndarray):
                layer.keep(change[index])
            elif layer.spec.window is None and isinstance(change, tuple):
                layer.compress(index, *change)
            elif layer.spec.window is None:
                layer.compress(index, change)
            layer.keys, layer.values = self.stored(layer.keys), self.stored(layer.values)

    def stored(self, x):
        return self.store(x) if inspect.isfunction(self.store) else np.float64(x.astype(self.store))

    def _pages_read(self, index, t, query, keys):
        quest, prompt = self.quest or (None, np.inf)
        if t < prompt or index < quest.dense_layers or self.spec.layers[index].window:
            return True
        size = keys.shape[1]
        keys = np.pad(keys, ((0, 0), (0, -size % self.page_size), (0, 0)))
        pages = keys.reshape(len(keys), -1, self.page_size, keys.shape[2])
        products = (query[:, :, None] * f(pages, axis=2)[:, None] for f in (np.min, np.max))
        bounds = np.maximum(*products).sum(axis=3).max(axis=1)
        bounds[:, t // self.page_size :] = -np.inf
        bounds[:, t // self.page_size] = np.inf
        return top(bounds, quest.pages).repeat(self.page_size, axis=1)[:, :size]


def run(tokens, edits=(), model=None, retention=None, quest=None, **cache):
    """The logits after every token, and each layer's final cache. `retention` has an interval."""
    model = model or tiny()
    if retention is not None:
        multiples = range(retention.interval, len(tokens) + 1, retention.interval)
        edits = [*((length, retention) for length in multiples), *edits]
    steps = [(at, x) for at, change in edits for x in getattr(change, "steps", [change])]
    edits = []
    for at, step in sorted((x for x in steps if x[0] <= len(tokens)), key=lambda x: x[0]):
        if getattr(step, "layer_share", 1) < 1:  # One pass cannot see a later layer's scores.
            step = _across_layers(run(tokens[:at], edits, model, **cache)[1], step)
        elif getattr(step, "rerotate", False) and not all(_is_even(x) for _, x in edits):
            # Then one layer's drop moves the keys of another that keeps all it has.
            layers = run(tokens[:at], edits, model, **cache)[1].items()
            whole = [(x.chosen(i, step)[0] == x.held).all() for i, x in layers if not x.spec.window]
            step = step, not all(whole)
        edits.append((at, step))
    kv = Oracle(model.kv_spec, len(tokens), edits, quest, **cache)
    hidden, _ = model(jnp.asarray(np.pad(tokens, (0, -len(tokens) % PADDED))), kv)
    return np.asarray(model.logits(hidden))[: len(tokens)], kv.layers


def _is_even(change):
    budget = getattr(change, "budget", None)
    return callable(change) or (isinstance(budget, int | float) and change.head_share == 1)


def _across_layers(layers, policy):
    """The masks, by layer, of a `TopTokens` whose layers compete."""
    layers = {i: x for i, x in layers.items() if x.spec.window is None}
    sure, stakes = zip(*(x.chosen(i, policy) for i, x in layers.items()), strict=True)
    rest = [
        np.where(x.held & ~own, x.scores(policy.score), -np.inf)
        for x, own in zip(layers.values(), sure, strict=True)
    ]
    won = top(np.concatenate(rest).ravel(), sum(stakes)).reshape(-1, rest[0].shape[1])
    mask = np.zeros((max(layers) + 1, max(map(len, sure)), won.shape[1]), bool)
    for index, own, more in zip(
        layers, sure, np.split(won, np.cumsum([*map(len, sure)])), strict=False
    ):
        mask[index, : len(own)] = own | more
    return mask


def logits(*arguments, **options):
    return run(*arguments, **options)[0]


def assert_follows(prompt, output, *arguments, atol=1e-3, **options):
    """A greedy completion has the oracle's tokens and log-probabilities."""
    want = logits([*prompt, *output.token_ids], *arguments, **options)[len(prompt) - 1 : -1]
    assert output.token_ids == want.argmax(axis=1).tolist()
    np.testing.assert_allclose(
        output.logprobs, np.log(softmax(want, True).max(1)), rtol=0, atol=atol
    )
