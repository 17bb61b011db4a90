"""The hybrid's components against reference refits and hand-computed values, and its accuracy on Gaussian classes."""

import math

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment

import blobs
import harness
from harness.runner.configured_method import configure_methods
from harness_methods.hybrid import Config, Hybrid
from harness_methods.hybrid.experts import RidgeRegression, fit_expert_weights
from harness_methods.hybrid.learner import PRIOR_WEIGHTS, Learner, balance_targets
from harness_methods.hybrid.version1 import HybridVersion1
from harness_methods.linear_probe import LinearProbe

CLASS_COUNT, FEATURE_DIM = 6, 32
BALANCED_COUNTS = [300] * CLASS_COUNT


class GaussianProblem:
    """Unit features around 12 class means. Text features are near the means, with a bias toward class 0."""

    def __init__(self, seed, name_noise=0.5, image_noise=0.33):
        self.image_noise = image_noise
        self.generator = torch.Generator().manual_seed(seed)
        self.offset = 2 * F.normalize(self.sample_normal(FEATURE_DIM), dim=0)
        self.means = F.normalize(self.sample_normal(2 * CLASS_COUNT, FEATURE_DIM), dim=1)
        names = self.means[:CLASS_COUNT] + name_noise * F.normalize(self.sample_normal(CLASS_COUNT, FEATURE_DIM), dim=1)
        names[0] += 0.1 * self.offset
        self.texts = 20 * F.normalize(names, dim=1)
        self.test, self.test_labels = self.sample_features([500] * CLASS_COUNT)

    def sample_normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def sample_features(self, counts):
        classes = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        features = self.offset + self.means[classes] + self.image_noise * self.sample_normal(len(classes), FEATURE_DIM)
        return F.normalize(features, dim=1), classes

    def fit(self, label_counts, pool_counts, *, use_names=True, output_count=CLASS_COUNT):
        """Returns the logits of the test features, and the learner."""
        (labeled, labels), (pool, _) = self.sample_features(label_counts), self.sample_features(pool_counts)
        features, config = torch.cat([labeled, pool]), Config()
        learner = Learner(features, labels, len(label_counts), config.ridge)
        if use_names:
            learner.add_names(self.texts.T, features)
        weight, bias, _ = learner.fit(output_count, config.rounds)
        return self.test @ weight + bias, learner

    def measure_accuracy(self, logits, first_class=0):
        return 100 * float((logits.argmax(1) == self.test_labels)[self.test_labels >= first_class].float().mean())

    @property
    def oracle_accuracy(self):
        """The nearest true class mean is the Bayes classifier, up to the normalization."""
        means = F.normalize(self.offset + self.means[:CLASS_COUNT], dim=1)
        return self.measure_accuracy((self.test - self.test.mean(0)) @ (means - means.mean(0)).T)

    @property
    def zero_shot_accuracy(self):
        return self.measure_accuracy(self.test @ self.texts.T)


@pytest.fixture(params=range(3))
def problem(request):
    return GaussianProblem(request.param)


def test_ridge_regression_and_its_leave_one_out_logits_equal_a_refit(problem):
    features, labels = problem.sample_features([5, 2, 3])
    features, targets, weights = features.double(), F.one_hot(labels).double(), torch.linspace(1, 3, 10).double()
    expert = RidgeRegression(features, weights, strength=0.3).fit(targets)

    weights, design = weights / weights.sum(), F.pad(features, (0, 1), value=1)
    penalty = 0.3 / 10 * weights @ (features - weights @ features).square().sum(1) + 1e-6
    ridge = torch.diag(F.pad(penalty.expand(FEATURE_DIM), (0, 1)))

    def refit(row_weights):
        weighted = design.T * row_weights
        return design @ torch.linalg.solve(weighted @ design + ridge, weighted @ targets) - weights @ targets

    torch.testing.assert_close(features @ expert.weight + expert.bias, refit(weights))
    for row in range(10):
        torch.testing.assert_close(expert.held_out[row], refit(weights.index_fill(0, torch.tensor(row), 0))[row])


@pytest.mark.parametrize(("sample_weight", "expected"), [(1e6, math.log(3)), (1e-6, 0.5)])
def test_expert_weight_is_the_mle_with_many_labels_and_the_prior_with_few(sample_weight, expected):
    # Correct for 3 of 4 images with a margin of 1, so the maximum-likelihood weight is log 3.
    logits, labels = torch.tensor([[1.0, 0]] * 3 + [[0, 1]])[:, :, None], torch.zeros(4, dtype=torch.long)
    weights = fit_expert_weights(logits, labels, torch.full([4], sample_weight), prior=torch.tensor([0.5]))
    assert weights.item() == pytest.approx(expected, rel=1e-3)


def test_balanced_targets_sum_to_the_class_sizes(problem):
    logits, class_sizes = problem.sample_normal(100, 3) + torch.tensor([5, 0, -5]), torch.tensor([20.0, 30, 50])
    targets = balance_targets(logits.softmax(1), class_sizes)
    torch.testing.assert_close(targets.sum(0), class_sizes, atol=0.01, rtol=0)
    torch.testing.assert_close(targets.sum(1), torch.ones(100))


def test_balanced_pool_with_two_shots_approaches_oracle_accuracy(problem):
    without_pool, with_pool = (
        problem.measure_accuracy(problem.fit([2] * CLASS_COUNT, counts)[0]) for counts in ([0], BALANCED_COUNTS)
    )
    assert without_pool + 1 < with_pool
    assert with_pool > problem.oracle_accuracy - 3


@pytest.mark.parametrize("label_counts", [[1] * CLASS_COUNT, [2] * CLASS_COUNT, [100] * 3], ids=str)
@pytest.mark.parametrize("pool_size", [0, 1])
def test_accuracy_without_a_useful_pool_stays_near_zero_shot(problem, label_counts, pool_size):
    logits, _ = problem.fit(label_counts, [pool_size] * CLASS_COUNT)
    assert problem.measure_accuracy(logits) > problem.zero_shot_accuracy - 3


@pytest.mark.parametrize("step", [1, -1])
def test_long_tailed_pool_approaches_oracle_accuracy(problem, step):
    logits, _ = problem.fit([60, 30, 15, 8, 5, 4], [1200, 600, 300, 150, 80, 40][::step])
    assert problem.measure_accuracy(logits) > problem.oracle_accuracy - 5


@pytest.mark.parametrize(("shots", "max_kept_fraction"), [(4, 0.5), (50, 0.1)])
def test_out_of_distribution_pool_is_discarded_and_a_clean_one_is_kept(shots, max_kept_fraction):
    problem = GaussianProblem(0, image_noise=0.18)

    def measure_kept_fraction(pool_counts):
        return problem.fit([shots] * CLASS_COUNT, pool_counts)[1].pool_size / sum(pool_counts)

    assert measure_kept_fraction(BALANCED_COUNTS) > 0.9
    assert measure_kept_fraction([0] * CLASS_COUNT + BALANCED_COUNTS) < max_kept_fraction


def test_classes_without_labels_are_learned_from_their_names(problem):
    logits, _ = problem.fit([100] * 3, [200] * 3 + [300] * 3)
    assert problem.measure_accuracy(logits, first_class=3) > 80
    assert problem.measure_accuracy(logits) > problem.zero_shot_accuracy + 3


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("class_count", [4, 8, 12])
def test_class_count_is_estimated_within_one(seed, class_count):
    problem, known_count = GaussianProblem(seed, image_noise=0.18), class_count // 2
    pool_counts = [30] * known_count + [50] * known_count
    logits, _ = problem.fit([20] * known_count, pool_counts, use_names=False, output_count=None)
    assert abs(logits.shape[1] - class_count) <= 1


@pytest.mark.parametrize("seed", range(3))
def test_classes_without_names_are_discovered(seed):
    problem = GaussianProblem(seed, image_noise=0.18)
    logits, _ = problem.fit([30] * 3, [70] * 3 + [100] * 3, use_names=False)
    confusion = F.one_hot(problem.test_labels).T.float() @ F.one_hot(logits.argmax(1)).float()
    rows, columns = linear_sum_assignment(confusion, maximize=True)
    assert columns[:3].tolist() == [0, 1, 2]
    assert confusion[rows, columns].sum() > 0.95 * confusion.sum()


def test_uninformative_names_are_downweighted():
    problem = GaussianProblem(0, name_noise=100)
    logits, learner = problem.fit([10] * CLASS_COUNT, BALANCED_COUNTS)
    assert learner.weights["names"] < PRIOR_WEIGHTS["names"] / 2
    assert problem.measure_accuracy(logits) > problem.oracle_accuracy - 2


@pytest.mark.parametrize("label_counts", [[1] * CLASS_COUNT, [3], [1], [2, 1, 1], [2, 0, 1]], ids=str)
@pytest.mark.parametrize(("use_names", "output_count"), [(True, CLASS_COUNT), (False, CLASS_COUNT), (False, None)])
def test_scores_are_finite_on_minimal_data(label_counts, use_names, output_count):
    for is_constant in (False, True):
        problem = GaussianProblem(0, image_noise=0 if is_constant else 0.33)
        problem.means *= not is_constant
        for pool_size in (0, 1, 60):
            logits, _ = problem.fit(label_counts, [pool_size], use_names=use_names, output_count=output_count)
            assert logits.isfinite().all()
            assert logits.shape[1] == output_count or (output_count is None and logits.shape[1] >= len(label_counts))


@pytest.mark.parametrize("shots", [2, 30])
def test_accuracy_is_not_below_the_probe_or_the_text_classifier(monkeypatch, shots):
    blobs.install_mock_backbone(monkeypatch)
    task = blobs.build_task([shots] * blobs.CLASS_COUNT, pool_size=300)
    hybrid, probe = (
        blobs.compute_accuracy(blobs.fit_method(cls, task, **settings)[0].predict(blobs.TEST_IMAGES))
        for cls, settings in [(Hybrid, {"more_templates": []}), (LinearProbe, {})]
    )
    assert hybrid >= max(probe, blobs.compute_accuracy(blobs.compute_zero_shot_logits())) - 1


def test_text_backbone_contributes_only_zero_shot_logits_unless_joined(monkeypatch):
    settings = blobs.install_two_backbones(monkeypatch) | {"more_templates": []}
    monkeypatch.setattr(blobs.MockBackbone, "feature_dim", 48, raising=False)
    task = blobs.build_task([4] * blobs.CLASS_COUNT, pool_size=100)
    text_features = blobs.MockBackbone().text_features("01234")
    for join_features in (False, True):
        text_weight = blobs.fit_method(Hybrid, task, join_features=join_features, **settings)[0].weight[48:]
        assert torch.allclose(F.normalize(text_weight.T), text_features, atol=1e-5) != join_features


def test_version_1_model_adds_the_votes_of_its_neighbors(monkeypatch):
    blobs.install_mock_backbone(monkeypatch)
    image = blobs.TEST_IMAGES[:1]
    direction = blobs.MockBackbone().image_features(image)
    method = HybridVersion1(HybridVersion1.Config(use_names=True, neighbours=3, vote_weight=201))
    # The three nearest are the only image of class 1 and two of the four of class 0, so the votes are 1 and ½.
    directions = torch.tensor([[1.0], [1], [1], [-1], [-1]]) * direction
    voters = {"centre": torch.zeros(48), "directions": directions, "classes": torch.tensor([1, 0, 0, 0, 0])}
    method.load_state_dict({"weight": torch.zeros(48, 2), "bias": torch.tensor([10.0, 20]), "voters": voters})
    torch.testing.assert_close(method.predict(image), torch.tensor([[10 + 1 / 3, 20 + 2 / 3]]))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, ["timm/vit_base_patch14_reg4_dinov2.lvd142m@168", "ViT-B-16-SigLIP2:webli"]),
        ({"backbone": "dinov2-small"}, ["timm/vit_small_patch14_dinov2.lvd142m@224", "ViT-B-16-SigLIP2:webli"]),
        ({"backbone": "clip-b16"}, ["ViT-B-16-quickgelu:openai"]),
    ],
)
def test_overridden_backbone_with_a_text_encoder_is_used_alone(overrides, expected):
    benchmark = harness.Benchmark(name="digits", protocol="ssl", data="digits")
    [method] = configure_methods(["hybrid"], "short", overrides, benchmark, check_backbones=False)
    assert method.config.list_backbones() == expected


@pytest.mark.parametrize(
    ("settings", "expected_advantages", "expected_counts"),
    [
        ({"use_names": False}, ["class count", "unlabeled data"], (40, 200)),
        ({"use_names": False, "use_class_count": False}, ["unlabeled data"], (40, 200)),
        ({"use_labels": False}, ["class names", "novel names", "class count", "unlabeled data"], (0, 200)),
        ({"use_pool": False}, ["class names", "novel names", "class count"], (40, 0)),
    ],
)
def test_record_reflects_an_ablation(settings, expected_advantages, expected_counts, tmp_path):
    settings = {"backbone": "tiny-clip:random", "max_pool_size": 200, **settings}
    [record] = harness.evaluate("owssl", Hybrid, seed=0, shots=8, settings=settings, results=tmp_path)
    assert record.advantages.describe() == ["pre-trained", *expected_advantages]
    assert (record.labels_used, record.notes["pool_kept"]) == expected_counts


@pytest.mark.parametrize(
    ("set_options", "message"),
    [
        ("--set use_names=false --set use_labels=false", "cannot both be false"),
        ("--set use_class_count=false", "needs use_names=false"),
        ('--set more_templates=["photo"]', "where the name goes"),
    ],
)
def test_invalid_settings_are_rejected(run_cli, set_options, message):
    outcome = run_cli("evaluate --protocol ssl --method hybrid", set_options)
    assert outcome.code == 2
    assert message in outcome.err


@pytest.mark.slow
def test_hybrid_outperforms_zero_shot_on_real_flowers(samples_directory, clip_weights_path, tmp_path):
    options = {"data": samples_directory / "flowers-sample", "shots": 2, "seed": 0, "results": tmp_path}
    zero_shot, hybrid = harness.evaluate("ssl", ["zsclip", "hybrid"], **options)
    assert hybrid.score >= zero_shot.score + 10
