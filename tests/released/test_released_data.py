"""Data goes both ways between today's code and the first release's own, in another process."""

import pytest

from ringfence.store import open_store
from tests.released import app
from tests.released.tree import python


@pytest.mark.parametrize("first", ["release", "today"])
def test_each_version_goes_on_from_what_the_other_stored(
    first, sql_url, tmp_path, released_env, capsys
):
    def release(act):
        return python(app.__file__, act, sql_url, tmp_path, env=released_env)

    def today(act):
        with open_store(sql_url) as store:
            getattr(app, act)(store, tmp_path)
        return capsys.readouterr().out

    one, other = (release, today) if first == "release" else (today, release)
    one("write")
    other("go_on")
    assert one("finish") == "finished\n"
