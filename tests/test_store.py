"""The SQL store, on SQLite and on a real PostgreSQL."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import traceback
from contextlib import closing
from dataclasses import replace
from unittest.mock import ANY

import psycopg
import pytest

from bide import Agent, Prompt, tool
from bide.core.errors import BideError, ConfigurationError, UnavailableError
from bide.store import connections, schema, sql
from bide.store.sql import SessionRow, Store
from tests.endpoint import calls
from tests.postgres import PASSWORD, Postgres


@pytest.fixture(scope="module")
def own_postgres():
    """Not the shared one, since these tests take it down."""
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue("own_postgres").database()


@pytest.fixture
async def open_store():
    opened = []
    yield lambda url: opened.append(Store(url)) or opened[-1]
    for store in opened:
        await store.close()


@pytest.fixture
def store(open_store, url):
    return open_store(url)


def connect(url):
    if url.startswith("sqlite"):
        return closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None))
    return closing(psycopg.connect(url, autocommit=True))


async def test_values_come_back_whole_and_in_the_order_asked(store):
    values = [b"", b"\0\xff", os.urandom(300_000), *(b"%d" % n for n in range(1_200)), b"7"]
    keys = await store.put(values, run_id="run")
    assert await store.get(keys[::-1]) == values[::-1]
    assert (await store.put([], run_id="run"), await store.get([])) == ([], [])


async def test_a_value_at_the_stated_limit_fits(store):
    value = os.urandom(1_000_000) * 100
    assert (await store.get(await store.put([value], run_id="run")) == [value]) is True


async def test_a_key_depends_on_the_scope_the_owner_the_parent_and_the_data(store):
    [key] = await store.put([b"a"], run_id="run")
    assert await store.put([b"a"], run_id="run") == [key]
    others = await store.put([b"b"], run_id="run") + await store.put([b"a"], run_id="other")
    others += await store.put([b"a"], run_id="run", parent=key)
    store.scope = "another/namespace"
    others += await store.put([b"a"], run_id="run")
    assert len({key, *others}) == 5


async def test_a_value_from_another_store_names_the_setting(store):
    for lookup in (store.get(["0" * 40]), store.ancestry("0" * 40)):
        with pytest.raises(ConfigurationError, match=r"another store.*pruned.*store= or BIDE_STORE"):
            await lookup


async def test_a_transcript_of_ten_thousand_pages_is_walked_oldest_first(store):
    keys = [f"{n * 7919 % 10_007:040}" for n in range(10_000)]
    page = {"scope": "", "run_id": "run", "size": 0, "data": b""}
    rows = [page | {"key": key, "parent": parent} for key, parent in zip(keys, [None, *keys], strict=False)]
    await store.run(lambda queries: queries.put(rows), write=True, size=60_000_000)
    [last] = await store.put([b"end"], run_id="later", parent=keys[-1])
    await store.put([b"fork"], run_id="later", parent=keys[5])
    assert await store.ancestry(last) == [*keys, last]


async def test_a_transcript_with_a_lost_page_is_not_passed_off_as_whole(store):
    [key] = await store.put([b"second"], run_id="run", parent="lost")
    with pytest.raises(ConfigurationError, match="no value 'lost'"):
        await store.ancestry(key)


async def test_of_many_writers_of_one_session_version_one_wins(open_store, url):
    stores = [open_store(url) for _ in range(3)]
    versions = [0]
    for _ in range(2):
        rows = [SessionRow(f"page {n}", ((f"run {n}", 0.1),), versions[-1]) for n in range(9)]
        won = await asyncio.gather(*(stores[n % 3].swap_session("chat", row) for n, row in enumerate(rows)))
        stored = await stores[0].session("chat")
        assert won.count(True) == 1
        assert stored == replace(rows[won.index(True)], version=stored.version)
        versions.append(stored.version)
    assert [await stores[0].delete_session("chat", version) for version in versions] == [False, False, True]
    assert not await stores[0].swap_session("chat", stored)
    assert await stores[0].session("chat") == SessionRow()


async def test_a_slow_writer_cannot_bring_a_deleted_session_back_over_a_new_one(store):
    await store.swap_session("chat", SessionRow("old"))
    stale = await store.session("chat")
    await store.delete_session("chat", stale.version)
    await store.swap_session("chat", SessionRow("new"))
    assert not await store.swap_session("chat", stale)


async def test_ids_are_any_text_and_compared_exactly(store):
    ids = ["", "a", "A", "a ", "a\0b", "'; DROP TABLE bide_sessions; --", "%s :x ?", "\ud800", "🙂" * 250]
    for n, id in enumerate(ids):
        assert await store.swap_session(id, SessionRow(str(n), ((id, 1.5),)))
        assert await store.claim([id], id) is None
        await store.put([b"x"], run_id=id)
    for n, id in enumerate(ids):
        assert await store.session(id) == SessionRow(str(n), ((id, 1.5),), ANY)
        assert await store.claimant([id]) == id


async def test_a_claim_is_all_or_nothing_and_its_owner_may_repeat_it(store):
    assert await store.claim(["a", "b", "a"], "first") is None
    assert await store.claim(["a", "b"], "first") is None
    assert await store.claim(["c", "b"], "second") == "first"
    assert await store.claimant(["c"]) is None
    assert await store.claimant(["c", "a"]) == "first"


async def test_rival_claims_in_any_order_have_one_winner(open_store, url):
    stores = [open_store(url) for _ in range(3)]
    ids = list("abcdefghi")
    rivals = await asyncio.gather(*(stores[n % 3].claim(ids[n:] + ids[:n], str(n)) for n in range(9)))
    assert rivals.count(None) == 1
    assert set(rivals) == {None, str(rivals.index(None))}


async def test_one_store_serves_several_event_loops(store):
    writes = (asyncio.to_thread(asyncio.run, store.put([b"%d" % n], run_id="run")) for n in range(4))
    assert await store.get([key for [key] in await asyncio.gather(*writes)]) == [b"0", b"1", b"2", b"3"]


async def test_a_pause_whose_id_is_too_long_to_index_is_refused(site, endpoint):
    endpoint.script(calls("pay"))
    engine = await site.start(Agent("clerk", model=endpoint.model(), tools={"pay": tool(approval=True)(lambda: "")}))
    paused = await engine.run("clerk", "Pay")
    await engine.get(paused.run_id).cancel()
    edited = paused.prompt.model_dump_json().replace(paused.interrupts[0].id, os.urandom(3_000).hex())
    with pytest.raises(ConfigurationError, match="Pass them unchanged"):
        await engine.start("clerk", prompts=[Prompt.model_validate_json(edited)])


async def test_an_upgrade_runs_each_new_step_once_and_the_old_release_then_refuses(open_store, url, monkeypatch):
    keys = await open_store(url).put([b"old"], run_id="run")
    steps = ["CREATE TABLE notes (n INTEGER)", "INSERT INTO notes VALUES (1)", "not SQL"]
    migrations = [lambda connection, step=step: connection.exec_driver_sql(step) for step in steps]
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, *migrations])
        with pytest.raises(BideError, match="syntax"):
            await open_store(url).check()
        schema.MIGRATIONS.pop()
        assert await asyncio.gather(*(open_store(url).get(keys) for _ in range(3))) == [[b"old"]] * 3
    with connect(url) as connection:
        assert connection.execute("SELECT n FROM notes").fetchall() == [(1,)]
    with pytest.raises(ConfigurationError, match=r"newer bide.*Upgrade bide"):
        await open_store(url).check()


async def test_a_locked_database_is_unavailable_until_it_is_released(open_store, url, monkeypatch):
    monkeypatch.setattr(connections, "LOCK_WAIT", 0.2)
    store = open_store(url)
    await store.check()
    with connect(url) as rival:
        rival.execute("BEGIN IMMEDIATE" if url.startswith("sqlite") else "BEGIN; LOCK bide_values")
        with pytest.raises(UnavailableError, match="lock"):
            await store.put([b"a"], run_id="run")
    assert await store.get(await store.put([b"a"], run_id="run")) == [b"a"]


@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_the_store_rides_out_a_restart_of_postgresql(open_store, own_postgres, end):
    url = own_postgres.database()
    busy, idle = open_store(url), open_store(url)
    keys = await busy.put([b"before"], run_id="run")
    await asyncio.gather(*(idle.get(keys) for _ in range(8)))
    getattr(own_postgres, end)()
    try:
        for store in (busy, open_store(url)):
            with pytest.raises(UnavailableError, match=f"postgresql://127.0.0.1:{own_postgres.port}/test_"):
                await store.get(keys)
    finally:
        own_postgres.start()
    swaps = await asyncio.gather(*(idle.swap_session(str(n), SessionRow()) for n in range(8)))
    assert swaps == [True] * 8
    assert await busy.get(keys) == [b"before"]


async def test_after_a_failover_the_store_leaves_its_read_only_connections(open_store, own_postgres):
    url = own_postgres.database()
    await open_store(url).check()
    store, alter = open_store(url), f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_read_only ="
    with connect(own_postgres.url("postgres")) as operator:
        operator.execute(f"{alter} on")
        with pytest.raises(UnavailableError, match="read-only"):
            await store.put([b"a"], run_id="run")
        await store.session("chat")
        operator.execute(f"{alter} off")
    assert await store.get(await store.put([b"a"], run_id="run")) == [b"a"]


async def test_a_silent_postgresql_holds_up_no_caller_and_no_thread(open_store, own_postgres, monkeypatch):
    store = open_store(own_postgres.database())
    keys = await store.put([b"before"], run_id="run")
    with own_postgres.frozen(), monkeypatch.context() as patch:
        patch.setattr(sql, "PATIENCE", 0.3)
        with pytest.raises(UnavailableError, match="did not answer"):
            await store.get(keys)
        while store._connections._sockets:
            await asyncio.sleep(0.01)
    assert await store.get(keys) == [b"before"]


async def test_a_sqlite_store_is_private_and_logs_ahead(open_store, tmp_path):
    await open_store(f"\ufeff SQLite:///{tmp_path}/my store.db\r\n").put([b"a"], run_id="run")
    modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}
    assert modes == {"my store.db": 0o600, "my store.db-wal": 0o600, "my store.db-shm": 0o600}


async def test_a_postgresql_url_is_read_as_people_type_it(open_store, own_postgres):
    url = own_postgres.database()
    keys = await open_store(url).put([b"a"], run_id="run")
    assert await open_store(f" {url.replace('postgresql', 'Postgres')}?sslmode=disable\n").get(keys) == [b"a"]
    with connect(url) as connection:
        connection.execute("CREATE ROLE odd SUPERUSER LOGIN PASSWORD 'p@ss w:rd#'")
    for password in ("p@ss w:rd#", "p%40ss%20w%3Ard%23"):
        assert await open_store(url.replace(f"bide:{PASSWORD}", f"odd:{password}")).get(keys) == [b"a"]


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("", "not a URL"),
        ("store.db", "sqlite:///path"),
        ("host=db password=hunter2", "not a URL"),
        ("mysql://me:hunter2@{server}/db", "no store for mysql"),
        ("sqlite://", "in-memory"),
        ("sqlite:///:memory:", "in-memory"),
        ("sqlite:///{folder}/store.db?timeout=30", "takes no options"),
        ("sqlite://store.db", "three slashes"),
        ("sqlite:///{folder}/absent/store.db", "does not exist"),
        ("sqlite:///{folder}", "unable to open"),
        ("sqlite:///{folder}/notes.txt", "not a database"),
        ("postgresql://me:hunter2/x@{server}/db", "Percent-encode"),
        ("postgresql://me:hunter2", "not a number"),
        ("postgresql://me:hunter2@{server}/db?colour=red", "unknown option"),
        ("postgresql://me:hunter2@{server}/db?connect_timeout=soon", "connect_timeout"),
        ("postgresql://bide:hunter2@{server}/postgres", "authentication failed"),
        ("postgresql://bide@{server}/postgres?password=hunter2", "authentication failed"),
        ("postgresql://bide:" + PASSWORD + "@{server}/absent", '"absent" does not exist'),
    ],
)
async def test_a_wrong_setting_is_explained_without_its_password(open_store, own_postgres, tmp_path, url, said):
    (tmp_path / "notes.txt").write_text("Not a database. " * 100)
    with pytest.raises(ConfigurationError, match=said) as caught:
        await open_store(url.format(folder=tmp_path, server=f"127.0.0.1:{own_postgres.port}")).check()
    shown = "".join(traceback.format_exception(caught.value))
    assert "hunter2" not in shown
    assert PASSWORD not in shown


def test_making_a_store_loads_no_driver_and_a_missing_one_is_named(tmp_path):
    program = """if True:
        import sys
        from bide.store.sql import Store
        print(Store("postgresql://me:hunter2@db/x"), Store("sqlite:///store.db") and "")
        print({"sqlalchemy", "psycopg"} & set(sys.modules))
        sys.modules["psycopg"] = None
        Store("postgresql://db/x")
    """
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout == "Store('postgresql://db/x') \nset()\n"
    assert "ConfigurationError: A PostgreSQL store needs the psycopg driver" in ran.stderr
    assert list(tmp_path.iterdir()) == []
