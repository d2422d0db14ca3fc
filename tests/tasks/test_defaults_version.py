import pytest

from covey.config.comparing import differing_keys, flatten
from covey.config.loading import configure
from covey.config.migration import with_saved_defaults
from covey.config.schema import as_table


@pytest.mark.parametrize(("name", "differences"), [("sokoban", ["task.defaults_version"]), ("arithmetic", [])])
def test_a_format_1_run_resumes_with_its_own_defaults(name, differences):
    config = configure({"model": {"name": "some/model"}, "task": {"name": name}})
    saved = as_table(config)
    del saved["task"]["defaults_version"]
    resumed = with_saved_defaults(config, saved)
    assert resumed.task.defaults_version == 1
    assert with_saved_defaults(config, as_table(resumed)).task.defaults_version == 1
    assert differing_keys([flatten(saved), flatten(as_table(resumed))]) == []
    assert differing_keys([flatten(saved), flatten(as_table(config))]) == differences
