import pytest

from ramp_study.backends.simulator.profile import load_profile
from ramp_study.core.conditions import parse_condition
from ramp_study.core.errors import InputError
from ramp_study.core.plan import load_plan
from ramp_study.core.units import format_duration, parse_duration_s

_PLAN = '[idle]\ngaps = ["200ms", "2 MIN", "0.2s"]\n'


@pytest.mark.parametrize("saved", [_PLAN, "\ufeff" + _PLAN, _PLAN.replace("\n", "\r\n"), f"# mine\n\n{_PLAN}\n\n"])
def test_load_plan_ignores_bom_line_endings_and_comments(tmp_path, saved):
    (tmp_path / "mine.toml").write_bytes(saved.encode())
    plan = load_plan(str(tmp_path / "mine.toml"))
    assert (plan.name, plan.idle.gaps_s, plan.context.cycles) == ("mine", (0.2, 120), 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[idle]\ngaps = [2]", "gaps: '2' is not a duration"),
        (b'[idle]\ngaps = ["90min"]', "outside 20 µs to 60 min"),
        (b'[idle]\ngapz = ["1s"]', "unknown field `gapz`"),
        (b'[idle]\nworkloads = ["sort"]', "'sort'.*idle.workloads"),
        (b'[idle]\ndurations = ["past-hold"]', "'past-hold' is not a duration"),
        (b'[throttle]\ngaps = ["past-hold"]', "'past-hold' is not a duration"),
        (b"[idel]\nrepeats = 1", "unknown section `idel`"),
        (b"[throttle]\ncycles = { sort = 1 }", "'sort'.*throttle.cycles"),
        (b"[context]\ncycles = -1", "context.cycles"),
        (_PLAN.encode("utf-16"), "not UTF-8 TOML"),
        (b"#" * (1 << 21), "over 1 MiB"),
        (b"a = " + b"[" * 100_000, "nested more than 32 levels"),
        (b"a = " + b"{a = " * 40 + b"1" + b"}" * 40, "nested more than 32 levels"),
        (b"a." * 400_000 + b"a = 1", "nested more than 32 levels"),
        (b"[" + b'"a" . ' * 100_000 + b"a]", "nested more than 32 levels"),
        (b"", "the plan is empty"),
        (b'# later\nname = "mine"\n[idle]\n[throttle]\n', "the plan is empty"),
        (b'[idle]\nramps = { spin = 0 }\ngaps = ["1s"]\nrepeats = 0\n[context]\ncycles = 0', "the plan is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_plan_error_names_the_file_and_cause(tmp_path, content, cause):
    (tmp_path / "mine.toml").write_bytes(content)
    with pytest.raises(InputError, match=f"mine.toml.*{cause}"):
        load_plan(str(tmp_path / "mine.toml"))


@pytest.mark.parametrize(
    "content",
    [
        'idle.watch = "3s"',
        "idle.ramps.copy = 1",
        'idle.traffic = [{ busy = "1ms", gap = "1ms" }]',
        "context.cycles = 1",
        "throttle.cycles.gemm = 1",
        'throttle.gaps = ["1ms"]',
        "sensor.repeats = 1",
    ],
)
def test_plan_with_one_measurement_is_not_empty(tmp_path, content):
    (tmp_path / "mine.toml").write_text(content)
    assert load_plan(str(tmp_path / "mine.toml")).name == "mine"


def test_load_error_lists_the_built_in_names():
    with pytest.raises(InputError, match="quick or standard"):
        load_plan("quik")
    with pytest.raises(InputError, match="h100 or geforce"):
        load_profile("a100")


@pytest.mark.parametrize(("text", "seconds"), [("20 µs", 2e-5), ("200 ms", 0.2), ("1.5 s", 1.5)])
def test_format_duration_inverts_parse_duration(text, seconds):
    assert (parse_duration_s(text), format_duration(seconds)) == (seconds, text)


@pytest.mark.parametrize(("text", "seconds"), [("1h", 3600), ("0.5 H", 1800), ("2min", 120)])
def test_parse_duration_accepts_hours_and_minutes(text, seconds):
    assert parse_duration_s(text) == seconds


def test_load_plan_keeps_a_function_name_that_looks_like_a_duration_key(tmp_path):
    (tmp_path / "mine.toml").write_text('idle.ramps."model:run_s" = 2')
    assert load_plan(str(tmp_path / "mine.toml")).idle.ramps == {"model:run_s": 2}


def test_parse_condition_gives_one_name_in_any_order():
    assert parse_condition("App-Clocks=1410 + persistence-off").name == "persistence-off+app-clocks=1410"


@pytest.mark.parametrize("text", ["persistence-on+persistence-off", "app-clocks+locked-clocks", "locked-clocks=0", ""])
def test_parse_condition_rejects_contradictions_and_unknown_names(text):
    with pytest.raises(InputError, match=r"contradicts|unknown condition"):
        parse_condition(text)
