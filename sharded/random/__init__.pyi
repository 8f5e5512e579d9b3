# Written by `python tests/stubs/write_stubs.py`: do not edit.
# mypy: disable-error-code="overload-overlap, override"

from sharded.array import Array
from sharded.ops.base.operands import ArrayLike, DTypeLike
from sharded.random.generator import Generator as Generator, default_rng as default_rng
from sharded.random.legacy import RandomState as RandomState
from typing import Any

def beta(a: ArrayLike, b: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """In [0, 1], with mean `a / (a + b)`."""
def binomial(n: ArrayLike, p: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """The number of successes in `n` trials."""
def bytes(length: int) -> Any:
    """Random bytes, on the driver."""
def chisquare(df: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """The sum of `df` squared normal variates."""
def choice(a: ArrayLike, size: Any = None, replace: bool = True, p: ArrayLike = None, *, device: Any = None) -> Any:
    """A sample of the elements of a vector, or of `arange(a)`, with probabilities `p`."""
def dirichlet(alpha: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """Vectors that sum to 1, along a new last axis."""
def exponential(scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Any:
    """Exponential, with mean `scale`."""
def f(dfnum: ArrayLike, dfden: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """The ratio of two chi-square variates, each over its degrees of freedom."""
def gamma(shape: ArrayLike, scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Any:
    """Gamma, with mean `shape * scale`."""
def geometric(p: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """The number of trials up to the first success."""
def get_state(legacy: bool = True) -> Any:
    """What `set_state` needs to repeat the draws from here: a tuple, or a dict if not `legacy`."""
def gumbel(loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Any:
    """The limiting distribution of maxima, with mode `loc`."""
def hypergeometric(ngood: ArrayLike, nbad: ArrayLike, nsample: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """The number of good items among `nsample` that are taken without replacement."""
def laplace(loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Any:
    """Exponential on either side of `loc`."""
def logistic(loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Any:
    """Logistic, centred on `loc`."""
def lognormal(mean: ArrayLike = 0.0, sigma: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Any:
    """The exponential of a normal variate."""
def logseries(p: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """Counts from 1, with probabilities in proportion to `p ** k / k`."""
def multinomial(n: ArrayLike, pvals: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """How often each outcome occurs in `n` trials, along a new last axis. The last takes the probability left."""
def multivariate_normal(mean: ArrayLike, cov: ArrayLike, size: Any = None, check_valid: str = 'warn', tol: float = 1e-08, *, device: Any = None) -> Any:
    """Correlated normal vectors, along a new last axis. The driver factors `cov`."""
def negative_binomial(n: ArrayLike, p: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """The number of failures before the `n`-th success."""
def noncentral_chisquare(df: ArrayLike, nonc: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """The sum of `df` squared normal variates, whose squared means add up to `nonc`."""
def noncentral_f(dfnum: ArrayLike, dfden: ArrayLike, nonc: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """As `f`, with a noncentral numerator."""
def normal(loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Any:
    """Normal, with mean `loc` and standard deviation `scale`."""
def pareto(a: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """Pareto of the second kind (Lomax), with shape `a`."""
def permutation(x: ArrayLike, *, device: Any = None) -> Array:
    """A copy of an array with its rows in random order; for an integer, of `arange(x)`."""
def poisson(lam: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Any:
    """The number of events in an interval, with mean `lam`."""
def power(a: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """In [0, 1], with a density in proportion to `x ** (a - 1)`."""
def rand(*shape: int, device: Any = None) -> Any:
    """Uniform in [0, 1), with a length for each axis."""
def randint(low: ArrayLike, high: ArrayLike = None, size: Any = None, dtype: DTypeLike = ..., *, device: Any = None) -> Any:
    """Integers, uniform in [low, high). With one bound, from 0 up to that."""
def randn(*shape: int, device: Any = None) -> Any:
    """Normal, with mean 0 and standard deviation 1, and a length for each axis."""
def random(size: Any = None, *, device: Any = None) -> Any:
    """Uniform in [0, 1)."""
def random_integers(low: ArrayLike, high: ArrayLike = None, size: Any = None, *, device: Any = None) -> Any:
    """Integers, uniform in [low, high]. With one bound, from 1 up to that."""
def random_sample(size: Any = None, *, device: Any = None) -> Any:
    """Uniform in [0, 1)."""
def ranf(size: Any = None, *, device: Any = None) -> Any:
    """Uniform in [0, 1)."""
def rayleigh(scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Any:
    """The length of a vector of two normal variates."""
def sample(size: Any = None, *, device: Any = None) -> Any:
    """Uniform in [0, 1)."""
def seed(seed: Any = None) -> None:
    """Starts the stream of `default_rng(seed)`."""
def set_state(state: Any) -> None:
    """Returns to a state that `get_state` gave."""
def shuffle(x: Any) -> None:
    """Puts the rows of a sharded or NumPy array, or the items of a list, in random order, in place."""
def standard_cauchy(size: Any = None, *, device: Any = None) -> Any:
    """Cauchy, with mode 0 and scale 1."""
def standard_exponential(size: Any = None, *, device: Any = None) -> Any:
    """Exponential, with mean 1."""
def standard_gamma(shape: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """Gamma, with scale 1."""
def standard_normal(size: Any = None, *, device: Any = None) -> Any:
    """Normal, with mean 0 and standard deviation 1."""
def standard_t(df: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """Student's t, with `df` degrees of freedom."""
def triangular(left: ArrayLike, mode: ArrayLike, right: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """With a density that rises from `left` to `mode` and falls to `right`."""
def uniform(low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Any:
    """Uniform from `low` towards `high`, which may be the smaller."""
def vonmises(mu: ArrayLike, kappa: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """Angles in [-pi, pi], with mode `mu` and concentration `kappa`."""
def wald(mean: ArrayLike, scale: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """Inverse Gaussian."""
def weibull(a: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """Weibull, with shape `a` and scale 1."""
def zipf(a: ArrayLike, size: Any = None, *, device: Any = None) -> Any:
    """Counts from 1, with probabilities in proportion to `k ** -a`."""

__all__ = [
    'Generator', 'RandomState', 'default_rng', 'beta', 'binomial', 'bytes', 'chisquare', 'choice', 'dirichlet',
    'exponential', 'f', 'gamma', 'geometric', 'get_state', 'gumbel', 'hypergeometric', 'laplace', 'logistic',
    'lognormal', 'logseries', 'multinomial', 'multivariate_normal', 'negative_binomial', 'noncentral_chisquare',
    'noncentral_f', 'normal', 'pareto', 'permutation', 'poisson', 'power', 'rand', 'randint', 'randn', 'random',
    'random_integers', 'random_sample', 'ranf', 'rayleigh', 'sample', 'seed', 'set_state', 'shuffle',
    'standard_cauchy', 'standard_exponential', 'standard_gamma', 'standard_normal', 'standard_t', 'triangular',
    'uniform', 'vonmises', 'wald', 'weibull', 'zipf',
]
