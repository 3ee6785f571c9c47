"""The space in which responses are clustered, and the coverage predictor.

scikit-learn fits them, and plain arrays apply them, so that a repertoire holds no pickle.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from outrider.models.hidden_states import HiddenStates
from outrider.types import Floats, Ints

DIMENSIONS, MOST_PROMPT_DIMENSIONS, PROBLEMS_PER_DIMENSION = 8, 64, 8
NEIGHBOURS = 3
SHRINKAGE = 0.3
FOLDS = 8


@dataclass
class Space:
    """A projection of hidden states, a Gaussian mixture over it, and the coverage predictor."""

    topic: Floats
    """An affine map from a prompt's states to the expected position of its responses."""
    projection: Floats
    means: Floats
    variances: Floats
    weights: Floats
    predictor: Floats
    """An affine map from the state at a prompt's end to the logits of the components."""
    early_predictor: Floats
    """The same map from the first layer's state, as a baseline."""

    def points(self, states: HiddenStates) -> Floats:
        """Project responses into the space, and subtract what their prompt's topic predicts."""
        return states.response @ self.projection - _with_one(_prompt_features(states)) @ self.topic

    def components(self, states: HiddenStates) -> Ints:
        """Return the mixture component of each response."""
        return self.components_at(self.points(states))

    def components_at(self, points: Floats) -> Ints:
        """Return the mixture component of each point."""
        return nearest(points, self.means, self.variances, self.weights)

    def predict(self, prompt_end: Floats) -> Floats:
        """Return, for each prompt, the probability that a response falls in each component."""
        return softmax_layer(self.predictor, prompt_end)


def fit_space(states: HiddenStates, problem: Ints, most_components: int, seed: int) -> Space:
    """Fit the space to responses' hidden states. `problem` numbers each row's problem, from 0."""
    from sklearn.linear_model import RidgeCV

    response = states.response.astype(float)
    by_problem = _means(response, problem)
    projection = _method_axes(response - by_problem[problem], by_problem - by_problem.mean(0))
    # Subtracting each problem's own mean would erase its dominant strategy. A small linear
    # function of the prompt takes out only what the topic predicts.
    prompts = _means(_prompt_features(states), problem)
    reduce = _reduction(prompts)
    ridge = RidgeCV(np.logspace(-2, 4, 13)).fit(
        _with_one(prompts) @ reduce, by_problem @ projection
    )
    topic = _affine(reduce, np.atleast_2d(ridge.coef_), ridge.intercept_)
    space = Space(topic, projection, *[np.empty(0)] * 5)
    points = space.points(states)
    space.means, space.variances, space.weights = fit_mixture(points, most_components, seed)
    return _with_predictors(space, states, problem)


def fit_labelled_space(
    states: Sequence[HiddenStates], problems: Sequence[Ints], labels: Sequence[int]
) -> tuple[Space, list[Floats]]:
    """Fit a space with a component for each label, to sets of responses that have one label each.

    The first set is unguided. Also return each set's points, from fits that left their problem out.
    """
    from sklearn.linear_model import Ridge, RidgeCV
    from sklearn.model_selection import GroupKFold, cross_val_predict

    sizes = list(map(len, problems))
    response = np.vstack([each.response for each in states], dtype=float)
    label, problem = np.repeat(labels, sizes), np.concatenate(problems)
    targets = np.eye(label.max() + 1)[label, 1:]
    ridge = RidgeCV(np.logspace(-3, 2, 11)).fit(response, targets)
    # There are more dimensions than responses, so the fit's own points would lie too far apart.
    folds = GroupKFold(min(FOLDS, problem.max() + 1))
    points = cross_val_predict(Ridge(ridge.alpha_), response, targets, groups=problem, cv=folds)
    points = points.reshape(targets.shape)
    means = _means(points, label)
    variances = np.tile((points - means[label]).var(0) + 1e-12, (len(means), 1))
    topic = np.zeros((_prompt_features(states[0]).shape[1] + 1, points.shape[1]))
    topic[-1] = -ridge.intercept_
    mixture = means, variances, np.bincount(label) / len(label)
    space = Space(topic, np.atleast_2d(ridge.coef_).T, *mixture, np.empty(0), np.empty(0))
    return _with_predictors(space, states[0], problems[0]), np.split(points, np.cumsum(sizes)[:-1])


def fit_mixture(points: Floats, most: int, seed: int) -> tuple[Floats, Floats, Floats]:
    """Fit a Dirichlet-process mixture, and return its used means, variances and weights."""
    from sklearn.mixture import BayesianGaussianMixture

    mixture = BayesianGaussianMixture(
        n_components=min(most, len(points) // 4),
        covariance_type="diag",
        weight_concentration_prior_type="dirichlet_process",
        reg_covar=1e-3 * points.var(0).mean() + 1e-12,
        covariance_prior=points.var(0) + 1e-12,
        init_params="k-means++",
        max_iter=300,
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore"):  # the fit need not converge fully
        labels = mixture.fit_predict(points)
    used = np.unique(labels)
    used = used[np.argsort(-mixture.weights_[used], kind="stable")]
    return mixture.means_[used], mixture.covariances_[used], mixture.weights_[used]


def nearest(points: Floats, means: Floats, variances: Floats, weights: Floats) -> Ints:
    """Return each point's most probable component."""
    distances = ((points[:, None] - means) ** 2 / variances + np.log(variances)).sum(-1)
    return (2 * np.log(weights) - distances).argmax(1)


def novelty(points: Floats, problem: Ints) -> Floats:
    """Return each rollout's distance to the nearest of a few of its problem's, scaled to mean 1."""
    distances = np.zeros(len(points))
    for rows in (np.flatnonzero(problem == each) for each in np.unique(problem)):
        shifts = range(1, min(NEIGHBOURS + 1, max(len(rows), 2)))
        apart = [np.linalg.norm(points[rows] - points[np.roll(rows, s)], axis=1) for s in shifts]
        distances[rows] = np.min(apart, axis=0)
    return distances / distances.mean() if distances.any() else distances + 1


def _with_predictors(space: Space, unguided: HiddenStates, problem: Ints) -> Space:
    weights = novelty(space.points(unguided), problem)
    targets = problem, space.components(unguided), weights, len(space.means)
    return replace(
        space,
        predictor=_fit_predictor(unguided.prompt_end, *targets),
        early_predictor=_fit_predictor(unguided.early_prompt_end, *targets),
    )


def _fit_predictor(
    features: Floats, problem: Ints, labels: Ints, weights: Floats, components: int
) -> Floats:
    from sklearn.linear_model import LogisticRegression

    reduce = _reduction(_means(features, problem))
    if components < 2:
        return np.zeros((len(reduce), components))
    # One made-up average rollout in each component, so that none has probability 0.
    inputs = np.vstack([_with_one(features) @ reduce, np.zeros((components, reduce.shape[1]))])
    targets, weights = np.append(labels, range(components)), np.append(weights, [1] * components)
    with warnings.catch_warnings(action="ignore"):
        fit: Any = LogisticRegression(C=0.05, max_iter=300).fit(inputs, targets, weights)
    layer = _affine(reduce, fit.coef_, fit.intercept_)
    return np.column_stack([np.zeros(len(layer)), layer]) if components == 2 else layer


def softmax_layer(layer: Floats, features: Floats) -> Floats:
    """Apply an affine layer, whose last row is the bias, and a softmax."""
    logits = _with_one(features) @ layer
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def _prompt_features(states: HiddenStates) -> Floats:
    return np.hstack([states.prompt, states.prompt_end])


def _with_one(rows: Floats) -> Floats:
    return np.column_stack([rows, np.ones(len(rows))])


def _means(rows: Floats, problem: Ints) -> Floats:
    return np.stack(
        [rows[problem == each].mean(0, dtype=float) for each in range(problem.max() + 1)]
    )


def _method_axes(within: Floats, between: Floats) -> Floats:
    """Return the axes along which one problem's responses differ much, and problems little.

    Variation along those axes reflects the method of solution, and not the topic.
    """
    _, spread, topics = np.linalg.svd(between, full_matrices=False)
    floor = SHRINKAGE * (spread**2).sum() / between.shape[1] + 1e-12
    damping = 1 - np.sqrt(floor / (spread**2 + floor))

    def whitened(rows: Floats) -> Floats:
        return rows - (rows @ topics.T * damping) @ topics

    return whitened(_principal_axes(whitened(within), DIMENSIONS).T).T


def _principal_axes(centred: Floats, count: int) -> Floats:
    from sklearn.utils.extmath import randomized_svd

    return randomized_svd(centred, min(count, *centred.shape), random_state=0)[2].T


def _reduction(rows: Floats) -> Floats:
    """Return an affine map to as many whitened dimensions as this many problems can determine."""
    count = max(1, min(MOST_PROMPT_DIMENSIONS, len(rows) // PROBLEMS_PER_DIMENSION))
    axes = _principal_axes(rows - rows.mean(0), count)
    spread = (rows @ axes).std(0)
    axes = axes / (spread + 1e-3 * spread.max() + 1e-6)
    return np.vstack([axes, -rows.mean(0) @ axes])


def _affine(reduce: Floats, coefficients: Floats, intercept: Floats) -> Floats:
    layer = reduce @ coefficients.T
    layer[-1] += intercept
    return layer
