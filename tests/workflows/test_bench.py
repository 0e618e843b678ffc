import json
from itertools import count

import pytest
from PIL import Image

from dgdeploy import workflows
from dgdeploy.artifacts.model_directory import ModelDirectory
from dgdeploy.evaluation import benchmark
from dgdeploy.evaluation.latency import Latency, measure_interleaved, measure_latency
from dgdeploy.runtime.backends import open_backend
from tests.helpers.fake_gpu import fake_gpu
from tests.helpers.graphs import make_frames, write_model


class FakeClock:
    """A clock that advances only through `advance_time`."""

    def __init__(self):
        self.now = 0.0

    def get_time(self):
        return self.now

    def advance_time(self, seconds):
        self.now += seconds

    def measure_latency(self, call, seconds, **options):
        return measure_latency(
            call, seconds, clock=self.get_time, sleep=self.advance_time, **options
        )


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def model_path(tmp_path):
    return write_model(tmp_path / "model.onnx")


def test_latency_reports_periodic_stall_in_p99_and_throughput(clock):
    call_indices = count()

    def stall_every_20th_call():
        clock.advance_time(0.081 if next(call_indices) % 20 == 0 else 0.001)

    latency = clock.measure_latency(stall_every_20th_call, 10)
    assert (latency.p50, latency.p90, latency.p99) == pytest.approx((1, 1, 81))
    assert latency.images_per_second == pytest.approx(200, rel=0.02)


def test_latency_excludes_warmup_and_times_20_or_more_calls(clock):
    call_indices = count()

    def stall_first_call():
        clock.advance_time(60 if next(call_indices) == 0 else 1)

    latency = clock.measure_latency(stall_first_call, 2, batch_size=4)
    assert (latency.call_count, latency.p99, latency.images_per_second) == (20, 1000, 4)


def test_latency_paces_calls_at_rate_and_excludes_idle_time(clock):
    latency = clock.measure_latency(lambda: clock.advance_time(0.002), 10, rate=5)
    assert (latency.call_count, latency.p99, latency.images_per_second) == pytest.approx((50, 2, 5))


def test_measure_interleaved_spreads_slowdown_over_all_calls(clock):
    def create_call(seconds):
        return lambda: clock.advance_time(5 * seconds if clock.now < 9 else seconds)

    calls = [create_call(0.001), create_call(0.002)]
    fast, slow = measure_interleaved(calls, 10, clock=clock.get_time, sleep=clock.advance_time)
    assert (slow.p50 / fast.p50, slow.p99 / fast.p99) == pytest.approx((2, 2))


def test_cpu_backend_stops_thread_spinning_between_calls(model_path):
    options = open_backend(model_path, "cpu", 2)._session.get_session_options()
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"


def test_bench_reports_backend_batch_and_images(dgdeploy, model_path):
    Image.fromarray(make_frames(1)[0]).save("frame.png")
    arguments = ("bench", model_path, "--seconds", 0.01, "--batch", 3, "--images", "frame.png")
    _, stdout, _ = dgdeploy(*arguments, "--json")
    result = json.loads(stdout)
    assert (result["backend"], result["batch"], result["stages"]) == ("cpu", 3, {})
    assert result["images"] == "1 of your images"
    for latency in (result["model_alone"], result["image_to_label"]):
        assert list(latency) == ["p50", "p90", "p99", "calls", "images_per_second"]
        assert 0 < latency["p50"] <= latency["p90"] <= latency["p99"]
    _, stdout, _ = dgdeploy(*arguments)
    assert "Model alone, batch 3" in stdout


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_bench_sums_engine_stage_times_over_split_batch(model_path, cuda_graphs):
    with fake_gpu():  # its events report 1 ms to copy in, 4 ms to launch and 0.25 ms to copy out
        engine_path = workflows.build(model_path, max_batch=2).path
        result = workflows.bench(engine_path, batch=4, seconds=0.01, cuda_graphs=cuda_graphs)
    medians = {stage: percentiles.p50 for stage, percentiles in result.stages.items()}
    assert medians == {"copy_in": 2, "compute": 8, "copy_out": 1}


@pytest.mark.parametrize(
    ("option", "value", "expected_message"),
    [
        ("--batch", 0, "batch must be from 1 to 4096, got 0"),
        ("--seconds", "nan", "got nan"),
        ("--seconds", "inf", "got inf"),
        ("--rate", 0, "rate must be greater than 0"),
        ("--engine", "model.plan", "not both"),
        ("--backend", "tensorrt", "tensorrt"),
        ("--images", "absent", "absent"),
    ],
)
def test_bench_rejects_bad_input_with_one_error(
    dgdeploy, model_path, option, value, expected_message
):
    exit_code, stdout, stderr = dgdeploy("bench", model_path, option, value)
    assert (exit_code, stdout, stderr.count("Error: ")) == (2, "", 1)
    assert expected_message in stderr


@pytest.fixture
def rank_with_latencies(tmp_path, monkeypatch):
    """Return a function that writes model files and ranks them with given latencies.

    Its keywords map a precision to the backends that accepted the file. It returns the precision
    and `passed` of each timing.
    """

    def rank_models(latencies_ms, **accepted_backends):
        store = ModelDirectory(tmp_path)
        for precision, backends in accepted_backends.items():
            write_model(store.model(precision), precision=precision, backends=backends)
        latencies = [
            Latency(p50=ms, p90=ms, p99=ms, call_count=20, images_per_second=1000 / ms)
            for ms in latencies_ms
        ]
        monkeypatch.setattr(benchmark, "measure_interleaved", lambda *_, **__: latencies)
        timings = benchmark.rank_files(store, [benchmark.generate_camera_frame()], 0, backend="cpu")
        return [(timing.precision, timing.passed) for timing in timings]

    return rank_models


def test_rank_files_puts_slower_int8_after_fp32(rank_with_latencies):
    ranking = rank_with_latencies([2, 3], fp32=("cpu",), int8=("cpu",))
    assert ranking == [("fp32", True), ("int8", True)]


def test_rank_files_does_not_pass_fp16_on_cpu_or_verdict_of_other_backend(rank_with_latencies):
    ranking = rank_with_latencies([3, 2, 1], fp32=("cpu",), fp16=("cpu",), int8=("openvino",))
    assert ranking == [("int8", False), ("fp16", False), ("fp32", True)]
