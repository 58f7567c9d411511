import copy

import pytest

from tests.methods.factories import find_changed_keys, prepare_run


@pytest.mark.parametrize("spatial_dims", [2, 3])
def test_adaptsegnet_trains_the_discriminator(spatial_dims):
    _, trainer = prepare_run("adaptsegnet", spatial_dims=spatial_dims)
    discriminator = copy.deepcopy(trainer.method.discriminator)
    trainer.run()
    assert find_changed_keys(discriminator, trainer.method.discriminator) == set(discriminator.state_dict())
