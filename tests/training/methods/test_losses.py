"""Each loss against a slow, literal transcription of its equation, gradients included."""

import math

import pytest
import torch
from torch.nn import functional as F

from dgdeploy.config.schema import DataConfig, DecAugConfig, Recipe, StylizeConfig
from dgdeploy.errors import DgdeployError
from dgdeploy.training.batch import BatchMetadata, ModelDimensions
from dgdeploy.training.distributed import SINGLE_PROCESS
from dgdeploy.training.methods.base import mean_over_domains
from dgdeploy.training.methods.decaug import DecAug
from dgdeploy.training.methods.feature_stylization import (
    EPSILON,
    compute_consistency_loss,
    compute_contrastive_loss,
    stylize_features,
)
from dgdeploy.training.models.classifier import compute_class_loss

SEEDS = range(3)


def create_normal_tensor(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def assert_same_value_and_gradients(actual, expected_value, inputs):
    torch.testing.assert_close(actual, expected_value)
    probe = torch.randn_like(actual)
    actual_gradients, expected = (
        torch.autograd.grad(
            (value * probe).sum(), inputs, retain_graph=True, materialize_grads=True
        )
        for value in (actual, expected_value)
    )
    assert any(gradient.abs().max() > 1e-6 for gradient in expected)
    torch.testing.assert_close(actual_gradients, expected)


def cross_entropy(logits, target):
    return -torch.log(logits[target].exp() / logits.exp().sum())


def reference_mean_over_domains(losses, domain):
    names = set(domain.tolist())
    losses_by_domain = [
        [loss for loss, d in zip(losses, domain, strict=True) if d == name] for name in names
    ]
    return sum(sum(group) / len(group) for group in losses_by_domain) / len(names)


def reference_stylize(z, noise, config):
    images, channels, height, width = z.shape
    low = torch.zeros_like(z)
    for y in range(height):
        for x in range(width):
            top, left = y - y % 2, x - x % 2
            low[:, :, y, x] = z[:, :, top : top + 2, left : left + 2].mean((2, 3))
    high = z - low
    by_channel = config.statistics == "channel"
    slices = list(low.transpose(0, 1) if by_channel else low)
    mu = torch.stack([values.mean() for values in slices])
    sigma = torch.stack(
        [(((values - values.mean()) ** 2).mean() + EPSILON).sqrt() for values in slices]
    )

    def sample_statistic(values, standard_normal):
        variance = ((values - values.mean()) ** 2).mean()
        return (values.mean() + (config.scale**2 * variance).sqrt() * standard_normal).detach()

    result = torch.zeros_like(z)
    for i in range(images):
        for c in range(channels):
            k = c if by_channel else i
            mu_new, sigma_new = (
                sample_statistic(mu, noise[i, 0, c]),
                sample_statistic(sigma, noise[i, 1, c]).abs(),
            )
            result[i, c] = high[i, c] + sigma_new * (low[i, c] - mu[k]) / sigma[k] + mu_new
    return result


def reference_contrastive_loss(features, label, domain, tau):
    f = [row / row.norm() for row in features]
    losses = []
    for i in range(len(f)):
        same_class = {j for j in range(len(f)) if j != i and label[j] == label[i]}
        same_domain = {j for j in range(len(f)) if j != i and domain[j] == domain[i]}
        total = sum(torch.exp(f[i] @ f[a] / tau) for a in same_class | same_domain)
        terms = [-torch.log(torch.exp(f[i] @ f[p] / tau) / total) for p in same_class]
        if terms:
            losses.append(sum(terms) / len(terms))
    return sum(losses) / len(losses)


@pytest.mark.parametrize("statistics", ["image", "channel"])
@pytest.mark.parametrize("size", [(4, 6), (5, 3), (1, 1)])
def test_stylize_features_matches_equation(statistics, size):
    torch.manual_seed(0)
    z, noise = create_normal_tensor(4, 3, *size), create_normal_tensor(4, 2, 3).detach()
    config = StylizeConfig(statistics=statistics, scale=10)
    assert_same_value_and_gradients(
        stylize_features(z, noise, config, SINGLE_PROCESS), reference_stylize(z, noise, config), [z]
    )


@pytest.mark.parametrize("statistics", ["image", "channel"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stylize_features_is_finite_for_constant_channel_or_image(statistics, dtype):
    torch.manual_seed(0)
    z = torch.randn(3, 4, 6, 6, dtype=dtype)
    z[0], z[:, 0] = 0, 0
    z.requires_grad_()
    result = stylize_features(
        z, torch.randn(3, 2, 4), StylizeConfig(statistics=statistics), SINGLE_PROCESS
    )
    result.square().sum().backward()
    assert result.dtype == dtype
    assert result.isfinite().all()
    assert z.grad.isfinite().all()


@pytest.mark.parametrize("seed", SEEDS)
def test_mean_over_domains_weights_domains_equally(seed):
    torch.manual_seed(seed)
    losses, domain = create_normal_tensor(11), torch.randint(3, (11,)) * 7
    assert_same_value_and_gradients(
        mean_over_domains(losses, domain), reference_mean_over_domains(losses, domain), [losses]
    )


def test_class_loss_equals_cross_entropy_for_uniform_prior():
    logits, label, uniform_prior = (
        create_normal_tensor(9, 4),
        torch.randint(4, (9,)),
        torch.full((4,), 0.25).double(),
    )
    expected_loss = F.cross_entropy(logits, label, reduction="none", label_smoothing=0.25)
    assert_same_value_and_gradients(
        compute_class_loss(logits, label, uniform_prior, 0.25), expected_loss, [logits]
    )


def test_class_loss_favors_no_present_class_and_penalizes_absent_class():
    label, prior = torch.tensor([0] * 99 + [1]), torch.tensor([99, 1, 0]).double() / 100
    bias = torch.tensor([0.0, 0, -30], dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(
        compute_class_loss(bias.expand(100, 3), label, prior, 0.25).sum(), bias
    )
    assert gradient[:2].abs().max() < 1e-9
    assert gradient[2] > 0


@pytest.mark.parametrize("seed", SEEDS)
def test_consistency_loss_matches_equation(seed):
    torch.manual_seed(seed)
    clean, stylized, domain = (
        create_normal_tensor(9, 4),
        create_normal_tensor(9, 4),
        torch.randint(3, (9,)),
    )
    losses = []
    for before, after in zip(clean.detach(), stylized, strict=True):
        target = (before / 0.5).exp() / (before / 0.5).exp().sum()
        losses.append(sum(target[k] * cross_entropy(after, k) for k in range(4)))
    expected_value = reference_mean_over_domains(losses, domain)
    assert_same_value_and_gradients(
        compute_consistency_loss(clean, stylized, domain, 0.5), expected_value, [clean, stylized]
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("domains", [1, 3])
def test_contrastive_loss_matches_equation(seed, domains):
    torch.manual_seed(seed)
    features, label, domain = (
        create_normal_tensor(12, 5),
        torch.randint(3, (12,)),
        torch.randint(domains, (12,)),
    )
    label[0], domain[0] = 9, 9 * (domains > 1)  # an anchor with no positive, alone in its domain
    expected_value = reference_contrastive_loss(features, label, domain, 0.15)
    assert_same_value_and_gradients(
        compute_contrastive_loss(features, label, domain, 0.15), expected_value, [features]
    )


def test_contrastive_loss_is_zero_without_positives():
    features = create_normal_tensor(3, 4)
    loss = compute_contrastive_loss(features, torch.arange(3), torch.zeros(3), 0.001)
    loss.backward()
    assert loss == 0
    assert not features.grad.any()


def create_decaug(seed=0, contexts=4, **config):
    torch.manual_seed(seed)
    recipe = Recipe(DataConfig("unused"), decaug=DecAugConfig(**config))
    method = DecAug(
        recipe, None, 6, ModelDimensions(class_count=3, context_count=contexts)
    ).double()
    label, context = torch.randint(3, (7,)), torch.randint(contexts, (7,))
    inputs = method.prepare_inputs(7, torch.Generator().manual_seed(seed), progress=0)
    batch = BatchMetadata(label, context, context, method_inputs=inputs)
    return method, batch, create_normal_tensor(7, 6)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("detach", [False, True])
def test_decaug_losses_match_equations(seed, detach):
    method, batch, z = create_decaug(
        seed, category=0.3, context=0.7, orthogonality=2.0, detach=detach
    )

    def compute_loss_and_gradient(branch, feature, target):
        logits = branch.classifier(branch.extractor(feature))
        loss = cross_entropy(logits, target)
        if not detach:
            return loss, torch.autograd.grad(loss, feature, create_graph=True)[0]
        (by_logits,) = torch.autograd.grad(loss, logits, retain_graph=True)
        return loss, torch.autograd.grad(logits, feature, by_logits, create_graph=True)[0]

    expected_value = {"category": 0, "context": 0, "orthogonality": 0}
    for feature, label, context in zip(z, batch.label, batch.context, strict=True):
        l1, g1 = compute_loss_and_gradient(method.category, feature, label)
        l2, g2 = compute_loss_and_gradient(method.context, feature, context)
        expected_value["category"] += 0.3 * l1 / 7
        expected_value["context"] += 0.7 * l2 / 7
        expected_value["orthogonality"] += 2.0 * (g1 @ g2 / (g1.norm() * g2.norm())) ** 2 / 7
    actual = method.compute_losses(z[None], method, batch)
    assert actual.keys() == expected_value.keys()
    for name in expected_value:
        assert_same_value_and_gradients(
            actual[name], expected_value[name], [z, *method.parameters()]
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_decaug_perturbs_context_along_its_gradient(seed):
    method, batch, z = create_decaug(seed, epsilon=3.0)
    alphas = torch.rand(7, generator=torch.Generator().manual_seed(seed))
    expected_value = []
    for feature, context, alpha in zip(z, batch.context, alphas.double(), strict=True):
        z1, z2 = method.category.extractor(feature), method.context.extractor(feature)
        loss = cross_entropy(method.context.classifier(z2), context)
        (g,) = torch.autograd.grad(loss, z2, retain_graph=True)
        expected_value.append(method.classifier(torch.cat([z1, z2 + alpha * 3.0 * g / g.norm()])))
    assert_same_value_and_gradients(
        method(z, batch), torch.stack(expected_value), [z, *method.parameters()]
    )


@pytest.mark.parametrize("detach", [False, True])
def test_decaug_is_finite_for_zero_gradient(detach):
    method, batch, z = create_decaug(detach=detach)
    method, z = method.float(), (1e5 * z).detach().float().requires_grad_()
    batch.label[:], batch.context[:] = method.category(z).argmax(1), method.context(z).argmax(1)
    assert not method.context.compute_gradient(method.context(z), batch.context).any()
    loss = sum(method.compute_losses(z[None], method, batch).values()) + method(z, batch).mean()
    loss.backward()
    assert math.isfinite(loss.item())
    assert all(tensor.grad.isfinite().all() for tensor in (z, *method.parameters()))


def test_decaug_folds_into_one_linear_layer():
    method, _, z = create_decaug()
    torch.testing.assert_close(F.linear(z, *method.fold_to_linear()), method(z), rtol=0, atol=1e-12)


def test_decaug_rejects_single_context():
    with pytest.raises(DgdeployError, match="at least two contexts"):
        create_decaug(contexts=1)
