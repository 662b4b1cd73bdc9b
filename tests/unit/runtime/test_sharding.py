import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust.runtime import sharding


@pytest.mark.parametrize("has_sample_axis", [False, True])
def test_shard_over_batch_splits_rows_and_replicates_scalars(has_sample_axis):
    device_count = jax.local_device_count()
    mesh = sharding.make_local_mesh(device_count if has_sample_axis else None)
    rows = np.arange(3 * device_count, dtype=np.float32)
    batch = sharding.put_sharded({"rows": rows, "offset": np.float32(1)}, mesh)

    def transform_shard(scale, shard):
        assert len(shard["rows"]) == (len(rows) if has_sample_axis else 3)
        return scale * shard["rows"] + shard["offset"]

    program = jax.jit(sharding.shard_over_batch(transform_shard, mesh))
    actual = program(sharding.put_replicated(np.float32(2), mesh), batch)
    np.testing.assert_array_equal(actual, 2 * rows + 1)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16"])
def test_match_varying_axes_changes_only_varying_axes(dtype):
    mesh = sharding.make_local_mesh()
    spec = jax.P(sharding.BATCH_AXIS)

    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec)
    def make_ones(shard):
        ones = sharding.match_varying_axes(jnp.ones(2, dtype), shard)
        assert jax.typeof(ones).manual_axis_type.varying == {sharding.BATCH_AXIS}
        return ones

    actual = jax.jit(make_ones)(np.full((mesh.size, 3), np.nan, np.float32))
    np.testing.assert_array_equal(actual, np.ones(2 * mesh.size, dtype), strict=True)
