"""Each log format, as its tool writes it and as other programs save it again."""

import re
from datetime import datetime, timedelta

import pytest

from ramp_study.core.errors import InputError
from ramp_study.results.loader import MAX_LOG_BYTES, load_log
from ramp_study.results.log_formats import table
from tests.results.logs.synthetic import (
    FORMATTERS,
    START,
    TABLE_FORMATTERS,
    GpuModel,
    format_afterburner,
    format_dcgm,
    format_dmon,
    format_gpuz,
    format_hwinfo,
    format_smi,
    format_tegrastats,
    format_timestamp,
)

POLLS = GpuModel().generate_polls(cycles=1, interval_s=0.25)
DURATION_S = (POLLS[-1].time - POLLS[0].time).total_seconds()
HEADER, *LINES = format_smi(POLLS).splitlines(keepends=True)
EXPECTED_EXTENT = (len(POLLS), 345, 1980, pytest.approx(DURATION_S, abs=1e-3))


def get_extent(gpu):
    return gpu["samples"], gpu["min_mhz"], gpu["max_mhz"], gpu["duration_s"]


def format_csv(header, format_row):
    return header + "\n" + "".join(f"{format_row(poll)}\n" for poll in POLLS)


def convert_to_semicolons(content):
    if content.startswith("#"):
        content = re.sub(" +", ",", re.sub(r"(?m)^ +| +$", "", content))
    return re.sub(r"(?<![.\d])(\d+)\.(\d+)(?![.\d])", r"\1,\2", content.replace(",", ";"))


CONVERSIONS = {
    "cr": lambda content: content.replace("\n", "\r").encode(),
    "powershell": lambda content: content.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no BOM": lambda content: content.encode("utf-16-le"),
    "utf-8 with a BOM": lambda content: content.encode("utf-8-sig"),
    "latin-1": lambda content: content.encode("latin-1"),
    "semicolons": convert_to_semicolons,
    "tabs": lambda content: convert_to_semicolons(content).replace(";", "\t"),
    "title": lambda content: f"Clocks, node seven\n\n{content}\n\n",
}


@pytest.mark.parametrize("name", FORMATTERS)
def test_reader_finds_the_measured_clock_and_load_in_each_format(show_json, name):
    result = show_json(FORMATTERS[name](POLLS))
    gpu, duration_s = result["gpus"][-1], None if name == "dcgmi dmon" else pytest.approx(DURATION_S, abs=0.9)
    assert (result["format"], result["notes"], gpu["load_from"]) == (name.partition(",")[0], [], "utilisation")
    assert get_extent(gpu) == (len(POLLS), 345, 1980, duration_s)
    assert [ramp["name"] for ramp in gpu["ramps"]] == ["ramp_up", "ramp_down"]


@pytest.mark.parametrize("name", TABLE_FORMATTERS)
def test_reader_gives_the_same_result_for_a_converted_file(show_json, name):
    content = FORMATTERS[name](POLLS)
    expected = show_json(content)
    assert [key for key, convert in CONVERSIONS.items() if show_json(convert(content)) != expected] == []


@pytest.mark.parametrize("name", FORMATTERS)
def test_reader_gives_the_same_result_for_any_chunk_size(show_json, monkeypatch, name):
    expected = show_json(FORMATTERS[name](POLLS))
    monkeypatch.setattr(table, "_CHUNK_SIZE", 700)
    assert show_json(FORMATTERS[name](POLLS)) == expected


@pytest.mark.parametrize(
    "format_time",
    [
        lambda time: time.isoformat() + "+05:30",
        lambda time: f"{time:%d.%m.%Y %H:%M:%S.%f}",
        lambda time: f"{time:%m/%d/%y %I:%M:%S.%f %p}",
        lambda time: f"{time:%d/%m/%Y %H:%M:%S.%f}",
        lambda time: f"{time:%a %b %d %H:%M:%S.%f UTC %Y}",
        lambda time: f"{time:%Y%m%d_%H%M%S.%f}",
        lambda time: f"{time:%H:%M:%S.%f}",
        lambda time: f"{time:%M:%S.%f}",
        lambda time: f"{(time - datetime(1970, 1, 1)).total_seconds():.3f}",
        lambda time: f"{1e9 * (time - datetime(1970, 1, 1)).total_seconds():.0f}",
    ],
)
def test_timestamps_continue_through_midnight_in_any_spelling(show_json, format_time):
    polls = GpuModel().generate_polls(cycles=1, interval_s=0.25, start=datetime(2027, 3, 4, 23, 59, 55))
    content = "timestamp,clocks.sm\n" + "".join(f"{format_time(poll.time)},{poll.mhz}\n" for poll in polls)
    assert get_extent(show_json(content)["gpus"][0]) == EXPECTED_EXTENT


@pytest.mark.parametrize(
    ("header", "format_row"),
    [
        ("elapsed_ns;sm_mhz", lambda poll: f"{1e9 * poll.elapsed_s:,.0f};{poll.mhz}"),
        ("t,gpuFreq", lambda poll: f"{poll.elapsed_s},{poll.mhz}"),
        ("elapsed_ms,SM Clock (MHz)", lambda poll: f"{1e3 * poll.elapsed_s},{poll.mhz}"),
        ("time_s,cpu_freq,max_sm_clock,gpu_freq_hz", lambda poll: f"{poll.elapsed_s},4000,2100,{poll.mhz}000000"),
        ("Time [s],graphics_clock,sm_mhz", lambda poll: f"{poll.elapsed_s},7,{poll.mhz}"),
        ("time,elapsed_s,core_clock_ghz", lambda poll: f"{poll.time:%H:%M:%S},{poll.elapsed_s},{poll.mhz / 1e3}"),
        ("index,epoch,ts,sm_clock", lambda poll: f"{POLLS.index(poll)},3,{poll.unix_s},{poll.mhz}"),
        ("Date,Time,Bus-Takt [MHz],GPU-Takt [MHz]", lambda poll: f"{poll.time:%d.%m.%Y,%H:%M:%S.%f},99,{poll.mhz}"),
        ("Date,Time,Fréquence du GPU [MHz]", lambda poll: f"{poll.time:%d.%m.%Y,%H:%M:%S.%f},{poll.mhz}"),
        ("Date,Time,显存频率 [MHz],GPU 频率 [MHz]", lambda poll: f"{poll.time:%d.%m.%Y,%H:%M:%S.%f},9,{poll.mhz}"),
    ],
)
def test_header_parser_recognises_column_aliases_and_units(show_json, header, format_row):
    assert get_extent(show_json(format_csv(header, format_row))["gpus"][0]) == EXPECTED_EXTENT


def test_reader_decodes_a_utf8_header_above_rows_in_a_legacy_code_page(show_json):
    rows = "".join(f"{poll.time:%d.%m.%Y,%H:%M:%S.%f},{poll.mhz},否\n" for poll in POLLS)
    content = "Date,Time,GPU 频率 [MHz],可用 [Yes/No]\n".encode("utf-8-sig") + rows.encode("gbk")
    assert get_extent(show_json(content)["gpus"][0]) == EXPECTED_EXTENT


@pytest.mark.parametrize(
    ("header", "cell", "expected_mask"),
    [
        ("clocks_event_reasons.active", "0x0000000000000604", 0x604),
        ("throttle_reasons", "SwPowerCap+HwPowerBrake", 0x84),
        ("clocks_throttle_reasons.sw_power_cap,clocks_throttle_reasons.hw_slowdown", "Not Active,Active", 0x8),
        ("clocks_event_reasons.hw_thermal_slowdown,clocks_event_reasons.board_limit", "Active,Active", 0x240),
        ("pviol,tviol", "35,1", 0x24),
        ("PerfCap Reason []", "19", 0x24),
        ("PerfCap Reason []", "16", 0),
        ("Performance Limit - Power [Yes/No],Performance Limit - Thermal [Yes/No]", "No,Yes", 0x20),
    ],
)
def test_reader_converts_each_kind_of_reason_to_nvml_bits(load_content, header, cell, expected_mask):
    (gpu,) = load_content(format_csv(f"time_s,gpu_clock,{header}", lambda poll: f"{poll.elapsed_s},{poll.mhz},{cell}"))
    assert set(gpu.log.readings.values["reasons"]) == {expected_mask}


def test_afterburner_power_in_per_cent_is_not_read_as_watts(load_content):
    assert set(load_content(format_afterburner(POLLS))[0].log.readings.values) == {
        "sm_mhz",
        "utilisation_pct",
        "reasons",
    }


def test_dcgm_fields_in_hertz_and_ratios_are_rescaled(load_content):
    content = format_csv("#Entity 1603 1613\nID", lambda poll: f"GPU 0 {poll.mhz}000000 {poll.utilisation_pct / 100}")
    values = load_content(content)[0].log.readings.values
    assert (values["sm_mhz"].max(), values["utilisation_pct"].max()) == (1980, 100)


def test_gpuz_memory_clock_is_reported_as_another_scale(show_json):
    (gpu,) = show_json(format_gpuz(POLLS).replace("GPU Temperature [°C]", "Memory Clock [MHz]"))["gpus"]
    assert "another scale than NVML's" in " ".join(gpu["notes"])


@pytest.mark.parametrize("jump", [timedelta(hours=1), timedelta(hours=-1), timedelta(days=3)])
def test_wall_clock_jump_is_not_part_of_a_hold(show_json, jump):
    jump_row = max(row for row, poll in enumerate(POLLS) if poll.utilisation_pct) + 4
    polls = POLLS[:jump_row] + [poll._replace(time=poll.time + jump) for poll in POLLS[jump_row:]]
    (gpu,) = show_json(format_smi(polls))["gpus"]
    assert gpu["duration_s"] == pytest.approx(DURATION_S, abs=0.3)
    assert all(metric["value"] < 5 for metric in gpu["metrics"] if metric["unit"] == "s" and metric["value"])


def test_appended_recording_may_have_other_columns(show_json):
    later_polls = GpuModel().generate_polls(cycles=1, interval_s=0.25, start=START + timedelta(days=2))
    appended = format_smi(later_polls, ("power.draw [W]", "timestamp", "utilization.gpu [%]", "clocks.sm [MHz]"))
    (gpu,) = show_json(format_smi(POLLS) + appended)["gpus"]
    assert get_extent(gpu) == (2 * len(POLLS), 345, 1980, pytest.approx(2 * DURATION_S))


@pytest.mark.parametrize("suffix", ["", "timestamp, clocks.sm\n"])
def test_line_truncated_inside_a_number_is_skipped(show_json, suffix):
    content = format_csv("timestamp, clocks.sm", lambda poll: f"{format_timestamp(poll.time)}, {poll.mhz}")
    (gpu,) = show_json(f"{content}{format_timestamp(POLLS[-1].time)}, 198{suffix}")["gpus"]
    assert get_extent(gpu) == EXPECTED_EXTENT


def test_dmon_rows_above_the_first_header_are_read(show_json):
    content = format_dmon(POLLS)
    assert show_json(content.split("\n", 2)[2]) == show_json(content)


def test_spreadsheet_total_row_is_not_a_sample(show_json):
    content = format_csv("app,time_s,sm_mhz", lambda poll: f"demo,{poll.elapsed_s},{poll.mhz}")
    assert show_json(content + "Total,900,25000\n") == show_json(content)


def test_complete_last_line_needs_no_line_end(show_json):
    assert show_json(format_smi(POLLS).rstrip("\n")) == show_json(format_smi(POLLS))


def test_invalid_lines_are_skipped_with_their_line_numbers(show_json):
    lines = [*LINES[:5], "Xid 79: GPU has fallen off the bus\n", HEADER, LINES[5].replace("345 MHz", "[N/A]")]
    result = show_json("".join([HEADER, *lines, LINES[6].replace("345 MHz", "3x5"), *LINES[7:]]))
    assert get_extent(result["gpus"][0]) == (len(POLLS) - 2, *EXPECTED_EXTENT[1:])
    assert sorted(re.findall(r"on line (\d+)", " ".join(result["notes"]))) == ["10", "7"]


def test_failed_read_counts_as_an_interval_in_a_log_without_timestamps(show_json):
    content = "clocks.sm [MHz]\n345 MHz\n[N/A]\n[N/A]\n1980 MHz\n"
    assert get_extent(show_json(content, interval="2s")["gpus"][0]) == (2, 345, 1980, 6)


@pytest.mark.parametrize("cell", ["1980", "1980.0", "1,980", "1.980", "1 980 MHz", "1,980.00", "1.980,0", "1.98E+03"])
def test_clock_parser_accepts_spreadsheet_number_formats(show_json, cell):
    assert show_json(f"index;clocks.sm\n0;{cell}\n")["gpus"][0]["max_mhz"] == 1980


@pytest.mark.parametrize(
    ("column", "labels"), [(", index", (", 0", ", 1")), (", uuid", (", GPU-a", ", GPU-b")), ("", ("", ""))]
)
def test_interleaved_gpus_are_separated(show_json, column, labels):
    def format_rows(poll):
        second_time = poll.time + timedelta(milliseconds=3)
        return f"{format_timestamp(poll.time)}, {poll.mhz}{labels[0]}\n{format_timestamp(second_time)}, 210{labels[1]}"

    gpus = show_json(format_csv(f"timestamp, clocks.sm{column}", format_rows))["gpus"]
    assert [get_extent(gpu)[:3] for gpu in gpus] == [(len(POLLS), 345, 1980), (len(POLLS), 210, 210)]


def test_gpus_with_columns_of_their_own_are_separated(show_json):
    content = format_csv("time_s,gpu0_sm_mhz,gpu3_sm_mhz", lambda poll: f"{poll.elapsed_s},210,{poll.mhz}")
    assert [(gpu["index"], gpu["max_mhz"]) for gpu in show_json(content)["gpus"]] == [(0, 210), (3, 1980)]


def test_hwinfo_integrated_gpu_is_a_separate_result(show_json):
    assert [(gpu["name"], gpu["max_mhz"]) for gpu in show_json(format_hwinfo(POLLS))["gpus"]] == [
        ("Synthetic Graphics", 300),
        ("NVIDIA Synthetic 9000", 1980),
    ]


@pytest.mark.parametrize("header", ["", "when,a1,b2,c3\n", "timestamp,power.draw,utilization.gpu,clocks.sm\n"])
def test_columns_option_replaces_a_missing_or_existing_header(show_json, header):
    result = show_json(header + "".join(LINES), columns="timestamp,clocks.sm,utilization.gpu,power.draw")
    assert result == show_json(format_smi(POLLS))


def test_columns_option_renames_single_columns(show_json):
    content = format_csv("tick,sm_clock,f1", lambda poll: f"{1e3 * poll.elapsed_s},7,{poll.mhz}")
    assert get_extent(show_json(content, columns="time_ms=tick,clocks.sm=f1")["gpus"][0]) == EXPECTED_EXTENT


def test_log_without_timestamps_has_no_times_unless_an_interval_is_given(show_json, log_path):
    (gpu,) = show_json(format_dcgm(POLLS))["gpus"]
    assert not [metric for metric in gpu["metrics"] if metric["unit"] == "s" and metric["value"] is not None]
    assert "--interval" in " ".join(gpu["notes"])
    with pytest.raises(InputError, match="--interval"):
        load_log(log_path)[0].iterate_segments()
    assert show_json(format_dcgm(POLLS), interval="250ms")["gpus"][0]["duration_s"] == 0.25 * (len(POLLS) - 1)


REFUSALS = {
    "it is empty": ("", {}),
    "it is JSON": ('[{"sm": 1}]', {}),
    "logged with noheader": ("".join(LINES), {}),
    "line 1 has 4 cell": ("".join(LINES), {"columns": "timestamp,clocks.sm"}),
    "'0 %' is not a clock": ("".join(LINES), {"columns": "timestamp,power.draw,clocks.sm,index"}),
    "'nope', which is not in its header": (format_smi(POLLS), {"columns": "power.draw=nope"}),
    "no row below the header": (HEADER, {}),
    "neither clocks.sm nor clocks.gr": (format_smi(POLLS).replace("current.sm", "max.sm"), {}),
    "sm is utilisation": (format_dmon(POLLS).replace("pclk", "  fb"), {}),
    "SACLK is the application clock": (format_dcgm(POLLS).replace("SMCLK", "MACLK"), {}),
    "run tegrastats with sudo": (re.sub(r"GR3D_FREQ \S+", "", format_tegrastats(POLLS)), {}),
    "one of 'target_freq', 'cpu_freq'": ("t,target_freq,cpu_freq\n1,2,3\n", {}),
    "both gpu_freq .* and gpu_clock": ("t,gpu_freq,gpu_clock\n1,2,3\n", {}),
    "HWiNFO log .* unknown language": ("Date,Time,GPU Kello [MHz]\n1.2.2027,10:00:00,300\n", {}),
    "advances by 100 a row and has no unit": ("time,sm_clock\n0,345\n100,345\n200,345\n", {}),
    "not in order": (HEADER + "".join(reversed(LINES)), {}),
    "line 2: '2027/03/04 09:30' is not a time": (re.sub(r":\d\d\.\d+", "", format_smi(POLLS)), {}),
    "alternate between 2 GPUs": ("clocks.sm\n" + "345\n1980\n" * 20, {}),
    "time between two rows": (format_dcgm(POLLS), {"interval": "0s"}),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusal_names_the_cause(show_json, cause):
    content, options = REFUSALS[cause]
    with pytest.raises(InputError, match=cause) as error:
        show_json(content, **options)
    assert ("noheader" in str(error.value)) == ("noheader" in cause)


def test_file_over_the_size_limit_is_refused_unread(log_path):
    with log_path.open("wb") as file:
        file.truncate(MAX_LOG_BYTES + 1)
    with pytest.raises(InputError, match="split it"):
        load_log(log_path)
