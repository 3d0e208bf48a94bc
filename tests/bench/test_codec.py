import pytest
import torch

from sonic import Machine
from sonic.bench import codec
from sonic.bench.links import compressing, gains, hosts
from tests.codec.samples import every_device


@every_device
def test_the_codec_is_set_beside_a_copy_with_its_ratio_and_error(device):
    found = codec.measure_case(codec.CASES[0], (256, 512), torch.device(device), rounds=1)
    assert found.ratio == 256 / 68
    assert found.relative_error == pytest.approx(5.9e-3, rel=0.02)
    assert found.within_bound
    assert found.operations["compress"].nbytes == 256 * 512 // 64 * (256 + 68)
    assert "3.76" in codec.report([found], torch.device(device))


def test_compression_is_timed_where_memory_forces_a_split(tmp_path):
    (tmp_path / "machine.yaml").write_text(hosts.Rates(300, 100).machine_text(("fp16", "fp32")))
    for layer in gains.QUICK[hosts.Rates(300, 100)]:
        exact, lossy = compressing.plans_for(
            layer, Machine.load(tmp_path / "machine.yaml")
        ).values()
        assert (exact.compressed, lossy.compressed) == (False, True)
        assert min(len(exact.shards), len(lossy.shards)) > 1


def test_only_plans_that_are_mostly_traffic_count_for_the_speed_up():
    def gain(compute_s, compressed_s, error):
        both = {"exact": 1.0, "compressed": compressed_s}
        samples = {name: (seconds,) for name, seconds in (both | {"compute": compute_s}).items()}
        names = dict.fromkeys(both, "rows 4")
        return gains.Gain("made up", "8×8", names, both, samples, {"compressed": error})

    found = [gain(0.1, 0.5, 0.01), gain(0.14, 0.8, 0.01), gain(0.2, 0.9, 0.03), gain(0.5, 1, 0.01)]
    assert [verdict.value for verdict in gains.verdicts(found)] == [2, 1.25, 75]
    assert gains.report(found).count("MISSED") == 2
