import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from harness.kit import clip
from harness.kit.parallel import parallel_map
from support import generate_noise


def test_parallel_map_sets_one_thread_per_worker_and_restores_thread_count(set_thread_count):
    set_thread_count(3)
    thread_states = set()

    def double(batch):
        thread_states.add((threading.current_thread() is threading.main_thread(), torch.get_num_threads()))
        return 2 * batch

    assert parallel_map(double, torch.arange(7).split(2)).tolist() == [0, 2, 4, 6, 8, 10, 12]
    assert thread_states == {(False, 1)}
    with ThreadPoolExecutor(1) as executor:
        assert torch.get_num_threads() == executor.submit(torch.get_num_threads).result() == 3


def test_parallel_features_equal_serial_features(set_thread_count):
    model, pixels = clip.load("tiny-clip:random", "cpu", dtype=torch.float32), generate_noise(11, 32)
    set_thread_count(1)
    expected = model.encode_images(pixels)
    set_thread_count(2)
    torch.testing.assert_close(model.encode_images(pixels), expected)
