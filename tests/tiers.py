"""Which tests `make test` leaves to `make test-end-to-end`. Each entry is the start of a test's id, after `tests/`."""

# These drive whole programs: services that are killed, a browser, replicas, Inductor. They run in this order, which
# is from the longest file to the shortest, so that no process is left alone with a long one at the end.
END_TO_END = (
    "end_to_end/chaos/",
    "end_to_end/manual/",
    "end_to_end/faults/",
    "training/replicas/",
    "launchers/test_faults.py",
    "cli/test_train.py",
    "end_to_end/",
    "api/dashboard/",
    "api/test_schema_fuzzing.py",
    "cli/test_examining.py",
    "cli/test_images.py",
    "cli/test_remote.py",
    "cli/test_several_files.py",
    "cli/test_starting.py",
    "worker/",
    "detectors/test_jobs.py",
    "runtime/test_custom_operator.py",
    "training/compiling/test_for_a_gpu.py",
)

# Of those, `make test` keeps the quick ones, and one of each area that it would otherwise miss.
KEPT = (
    "api/dashboard/test_training.py::test_dropped_model_and_table_come_back_as_a_better_model",
    "cli/test_train.py::test_train_says_what_it_chose_and_ends_with_before_and_after",
    "detectors/test_jobs.py::test_reported_scores_are_pycocotools_on_the_returned_file",
    "end_to_end/formats/test_fixtures.py::test_data_directory_of_a_release_opens_whole_and_its_jobs_go_on[0.1.0",
    "end_to_end/formats/test_fixtures.py::test_this_release_has_a_fixture",
    "end_to_end/manual/test_pages.py",
    "end_to_end/operations/",
    "end_to_end/test_docker.py",
    "end_to_end/test_install_advice.py",
    "end_to_end/test_names_stay_text.py",
    "end_to_end/versions/",
    "training/replicas/test_steps.py::test_two_replicas_end_where_plain_torch_does_and_share_the_rows",
)


def place_among_end_to_end(test_id):
    """The index of the test's entry in `END_TO_END`, or None for a test of `make test`."""
    name = test_id.removeprefix("tests/")
    if name.startswith(KEPT):
        return None
    return next((place for place, start in enumerate(END_TO_END) if name.startswith(start)), None)
