"""A model's lineage is not cut by deleting another."""

import sqlalchemy as sa

from onnxfit.schemas.descriptions import Scores
from onnxfit.schemas.resources import Result
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.backup import back_up, restore_from
from onnxfit.store.catalog import lineage, models
from onnxfit.store.db import tables
from onnxfit.store.jobs import queue, records


def retrained(bench, parent):
    job_id, id = bench.submit(parent), bench.model()
    scores = {"before": None, "after": Scores(loss=1), "measured_on": "train"}
    bench.do(queue.succeed, bench.claim(), Result(**scores, improved=True, trained_weights=[], model_id=id))
    bench.do(lambda tx: tx.execute(sa.update(tables.models).filter_by(id=id).values(parent_id=parent, job_id=job_id)))
    return id


def line_of(bench, length):
    line = [bench.model()]
    while len(line) < length:
        line.append(retrained(bench, line[-1]))
    return line


def places(relatives):
    return [(each.id, each.deleted) for each in relatives]


def kept(bench):
    return set(bench.do(lambda tx: tx.scalars(sa.select(tables.deleted_models.c.id)).all()))


def test_deleted_models_keep_their_places_in_both_directions_and_in_a_backup(bench, tmp_path):
    a, b, c, d, e = line_of(bench, 5)
    before = bench.do(lineage.of, e)

    for id in (c, b):
        bench.do(models.delete, id)

    after = bench.do(lineage.of, e)
    assert places(after.ancestors) == [(d, False), (c, True), (b, True), (a, False)]
    assert [each.model_copy(update={"deleted": False}) for each in after.ancestors] == before.ancestors
    assert places(bench.do(lineage.of, a).descendants) == [(b, True), (c, True), (d, False)]
    back_up(bench.settings, tmp_path / "backup")
    target = Settings(data_dir=tmp_path / "restored", database_url=None, storage_url=None)
    restore_from(target, tmp_path / "backup")
    with Store(target) as store, store.database.read() as tx:
        assert lineage.of(tx, e) == after


def test_nothing_is_kept_of_a_deleted_model_once_none_descends_from_it(bench):
    a, b, c = line_of(bench, 3)
    branch = retrained(bench, a)
    for id in (a, b):
        bench.do(models.delete, id)
    assert kept(bench) == {a, b}

    bench.do(models.delete, c)
    assert kept(bench) == {a}
    bench.do(models.delete, branch)
    assert kept(bench) == set()


def test_long_lineage_is_cut_at_the_nearest_relatives(bench, monkeypatch):
    monkeypatch.setattr(lineage, "MOST_RELATIVES", 2)
    a, b, c, d = line_of(bench, 4)
    for id in (b, c):
        bench.do(models.delete, id)

    from_the_top = bench.do(lineage.of, a)
    assert places(bench.do(lineage.of, d).ancestors) == [(c, True), (b, True)]
    assert (places(from_the_top.descendants), from_the_top.has_more_descendants) == ([(b, True), (c, True)], True)


def test_upgrade_finds_the_models_that_were_deleted_before_from_their_jobs(bench):
    a, b, c, d = line_of(bench, 4)
    childless = retrained(bench, a)
    _, without_its_job, last = line_of(bench, 3)
    job_of_c = bench.do(models.get, c).job_id
    bench.do(records.delete, bench.do(models.get, without_its_job).job_id)
    for id in (b, c, childless, without_its_job):
        bench.do(models.delete, id)
    with bench.store.database.write() as tx:
        tx.exec_driver_sql("DROP TABLE deleted_models")
        tx.exec_driver_sql("UPDATE alembic_version SET version_num = '0002'")

    with Store(bench.settings) as store, store.database.read() as tx:
        ancestors, unknown = lineage.of(tx, d).ancestors, lineage.of(tx, last).ancestors

    assert places(ancestors) == [(c, True), (b, True), (a, False)]
    assert (ancestors[0].job_id, ancestors[0].name) == (job_of_c, None)
    assert places(unknown) == [(without_its_job, True)]
    assert kept(bench) == {b, c}
