"""A pytest plug-in that names every test which fails for a gap of Wine's. One that passes after all is an error."""

import pytest

_SUSPENDED = "Under Wine, psutil reports a suspended process as running"
GAPS = {
    "test_a_frozen_worker_is_named_with_its_stack_and_its_step": _SUSPENDED,
    "test_another_node_sends_the_stacks_of_its_workers": _SUSPENDED,
    "test_a_grammar_that_would_overflow_the_stack_is_refused[lark]": (
        "Wine ends only the thread whose stack overflows, so the grammar is refused for its time instead"
    ),
    "test_a_hub_snapshot_of_links_with_an_unlisted_draft_head_loads": (
        "Wine's CreateSymbolicLink reports success and makes no link"
    ),
    "test_printed_commands_can_be_pasted_into_this_systems_shell[quoted word]": (
        "Wine's `cmd /c` keeps the carets when escaped quotes lie between quoted pieces"
    ),
    "test_the_launcher_for_cmd_passes_every_value_literally[beyond ascii]": (
        "Wine's cmd reads a script in the OEM code page, whatever chcp has set"
    ),
}


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if reason := GAPS.get(item.name) or GAPS.get(item.name.partition("[")[0]):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
