import copy

from tests.methods.factories import find_changed_keys, prepare_run


def test_tta_trains_only_a_copy_of_the_normaliser():
    _, trainer = prepare_run("tta")
    parts = copy.deepcopy(trainer.method.parts)
    trainer.run()
    assert not find_changed_keys(parts, trainer.method.parts)
    assert find_changed_keys(parts.normaliser, trainer.method.segmenter.translator)
