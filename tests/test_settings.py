import pytest

from lanes.names import any_of, series_id, subject_tail
from lanes.units import DAY, FOREVER, MS, SECOND
from ticklane import TicklaneError, settings


def test_a_class_inherits_from_default_and_the_first_match_wins():
    policy = settings.parse("""
        [class.es]
        match = ["cme:ES?"]
        interval = "0s"
        [class.futures]
        match = ["cme:*", "ice:*"]
        keep_ticks = "30d"
        [class.default]
        max_age = "2s"
    """).policy()
    chosen = [policy.class_of(series) for series in ("cme:ESH", "cme:ESH7", "nyse:cme:A")]
    assert [(c.name, c.max_age_ns, c.interval_ns, c.keep_ticks_ns) for c in chosen] == [
        ("es", 2 * SECOND, 0, FOREVER),
        ("futures", 2 * SECOND, 100 * MS, 30 * DAY),
        ("default", 2 * SECOND, 100 * MS, FOREVER),
    ]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("natz = 1", "natz: there is no such key"),
        ('http = "8700"', "http: '8700' is not HOST:PORT"),
        ('nats = "me:s3cret@a:4222"', "nats: write URLs such as"),
        ("lanes = 0", "lanes: Expected `int` >= 1"),
        ('spill_limit = "big"', "spill_limit: 'big' is not a size"),
        ('[class.default]\nmax_age = "5 parsecs"', "class.default.max_age: '5 parsecs' is not a duration"),
        ("[class.default]\nmax_age = 5", "class.default.max_age: Expected `str`"),
        ('[class.fx]\nmatch = ["*"]\nmaxage = "5s"', "class.fx.maxage: there is no such key"),
        ('[class.fx]\nmatch = ["*"]\nstore = "all"', "class.fx.store: Invalid enum value"),
        ("[class.fx]", "class.fx.match: this class needs patterns"),
        ('[class."a.b"]\nmatch = ["*"]', "class.a.b: a name is"),
        ('[class.default]\ntimezone = "Mars/Base"', "class.default.timezone"),
        ('[class.default]\nsession = "9-5"', "class.default.session"),
        ('[class.default]\nsession = "09:00-17:00 Mo-Fr"', "class.default.session"),
        ("[source.a]\ncontiguous = true", "source.a.contiguous: there is no such key"),
        ("class = 3", "class: Expected `object`"),
    ],
)
def test_a_bad_setting_is_refused_with_its_key(text, named):
    with pytest.raises(TicklaneError) as error:
        settings.parse(text)
    assert str(error.value).startswith(named)


def test_options_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    path = tmp_path / "a.toml"
    path.write_bytes(b'\xef\xbb\xbfname = "file"\r\nlanes = 3\r\nhttp = "a:1"\r\n')
    monkeypatch.setenv("TICKLANE_LANES", "5")
    monkeypatch.setenv("TICKLANE_NAME", "variable")
    chosen = settings.load(path, name="option")
    assert (chosen.name, chosen.lanes, chosen.http) == ("option", 5, "a:1")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://me:s3c@ret@db/x", "postgresql://me:***@db/x"),
        ("postgresql://me@db/x?password=s3cret&a=1", "postgresql://me@db/x?password=***&a=1"),
        ("host=db password=s3&cret user=me", "host=db password=*** user=me"),
        ("host=db password = 's3 \\' cret' user=me", "host=db password = *** user=me"),
        ("nats://s3cret@a:4222,tls://me:s3cret@b", "nats://***@a:4222,tls://me:***@b"),
    ],
)
def test_secrets_are_masked(text, shown):
    assert settings.parse("", {"store": text}).shown()["store"] == shown


def test_patterns_know_only_star_and_question_mark_and_never_take_long():
    assert any_of(["a:[1].*"]).fullmatch("a:[1].\n")
    assert not any_of(["a:[1].*"]).fullmatch("a:1.x")
    assert any_of(["*b*b?"]).fullmatch("abbbbc")
    assert not any_of(["*a" * 30 + "b"]).fullmatch("a" * 128)


def test_identities_and_subjects_never_change():
    assert series_id("binance:BTCUSDT") == 2031280039854288808
    assert subject_tail("nyse:BRK.B ~é%*_-") == "nyse.BRK%2EB%20%7E%C3%A9%25%2A_-"
