"""Synthetic logs with known ramps, in the format of each tool."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np

START = datetime(2027, 3, 4, 9, 30)
IDLE_MHZ, FULL_MHZ = 345, 1980
SMI_FIELDS = ("timestamp", "clocks.current.sm [MHz]", "utilization.gpu [%]", "power.draw [W]")


class Poll(NamedTuple):
    time: datetime
    mhz: int
    utilisation_pct: int
    power_w: float

    @property
    def elapsed_s(self):
        return (self.time - START).total_seconds()

    @property
    def unix_s(self):
        return (self.time - datetime(1970, 1, 1)).total_seconds()


@dataclass(frozen=True)
class GpuModel:
    """Each cycle is idle, then load. The sensor holds its values between updates, as NVML does."""

    idle_s: float = 6.0
    load_s: float = 3.0
    delay_s: float = 0.2
    tau_s: float = 1e-6
    hold_s: float = 2.0
    throttled_mhz: float | None = None  # from a second into each load
    dip_s: tuple[float, float] = (0, 0)  # when, in each load, the clock is a quarter lower
    refresh_s: float = 0.1
    window_s: float = 0.2  # of utilisation

    def generate_polls(self, cycles=3, interval_s=0.1, start=START, seed=0):
        rng = np.random.default_rng(seed)
        starts_s = np.cumsum(self.idle_s + self.load_s + rng.uniform(0, 0.7, cycles)) - self.load_s
        end_s = starts_s[-1] + self.load_s + self.idle_s
        t_s = np.cumsum(interval_s * rng.uniform(1, 1.02, int(end_s / interval_s / 1.01))).round(3)

        def compute_time_since_load_s(times_s):
            index = np.searchsorted(starts_s, times_s) - 1
            return np.where(index < 0, 1e6, times_s - starts_s[index])

        updates = (t_s // self.refresh_s).astype(int)
        since_s = compute_time_since_load_s(updates * self.refresh_s)
        is_busy = since_s < self.load_s
        progress = -np.expm1(-np.maximum(since_s - self.delay_s, 0) / self.tau_s)
        progress[since_s >= self.load_s + self.hold_s] = 0
        mhz = IDLE_MHZ + 15 * np.rint(progress * (FULL_MHZ - IDLE_MHZ) / 15)
        if self.throttled_mhz:
            mhz[is_busy & (since_s > 1)] = self.throttled_mhz
        mhz[(since_s >= self.dip_s[0]) & (since_s < self.dip_s[1])] *= 0.75
        power_w = 60 + mhz * np.where(is_busy, 0.23, 0.03) + rng.uniform(0, 2, updates[-1] + 1)[updates]
        since_s = compute_time_since_load_s(t_s // self.window_s * self.window_s)
        busy_s = np.minimum(since_s, self.load_s) - np.minimum(np.maximum(since_s - self.window_s, 0), self.load_s)
        return build_polls(t_s, mhz, 100 * busy_s / self.window_s, power_w, start)


def build_polls(t_s, mhz, utilisation_pct, power_w, start=START):
    times = (start + timedelta(seconds=time_s) for time_s in t_s.tolist())
    integers = (np.rint(column).astype(int).tolist() for column in (mhz, utilisation_pct))
    return list(map(Poll, times, *integers, np.round(power_w, 2).tolist()))


def build_phases(*phases, interval_s=1.0):
    """Return polls from phases of (row count, clock in MHz, utilisation in per cent, power in W)."""
    row_counts, *columns = zip(*phases, strict=True)
    return build_polls(interval_s * np.arange(sum(row_counts)), *(np.repeat(column, row_counts) for column in columns))


def format_timestamp(time):
    return f"{time:%Y/%m/%d %H:%M:%S.%f}"[:-3]


def format_smi(polls, fields=SMI_FIELDS, **extra_columns):
    """`extra_columns` maps a field to a function from a poll to its cell."""
    lines = [", ".join([*fields, *extra_columns])]
    for poll in polls:
        cells = {
            "time": format_timestamp(poll.time),
            "cloc": f"{poll.mhz} MHz",
            "util": f"{poll.utilisation_pct} %",
            "powe": f"{poll.power_w:.2f} W",
        }
        extra_cells = (str(get_cell(poll)) for get_cell in extra_columns.values())
        lines.append(", ".join([*(cells[field[:4]] for field in fields), *extra_cells]))
    return "\n".join(lines) + "\n"


def _repeat_header(header, rows, period):
    return "".join(row if index % period else header + row for index, row in enumerate(rows))


def format_dmon(polls):
    header = "#Date       Time        gpu   pwr gtemp mtemp    sm   mem  mclk  pclk\n"
    header += "#YYYYMMDD   HH:MM:SS    Idx     W     C     C     %     %   MHz   MHz\n"
    rows = (
        f" {time:%Y%m%d   %H:%M:%S}      0 {power_w:5.0f}    40     - {percent:5}     3  2619 {mhz:5} \n"
        for time, mhz, percent, power_w in polls
    )
    return _repeat_header(header, rows, 20)


def format_dcgm(polls):
    header = "#Entity   SACLK   SMCLK   GPUTL   POWER\nID        MHZ     MHZ             W\n"
    rows = (f"GPU 0     1230    {mhz:<7} {percent:<7} {power_w:.3f}\n" for _, mhz, percent, power_w in polls)
    return _repeat_header(header, rows, 14)


def format_gpuz(polls):
    header = "        Date        , GPU Clock [MHz] , GPU Temperature [°C] , GPU Load [%] , Board Power Draw [W] ,\n"
    return header + "".join(
        f"{time:%Y-%m-%d %H:%M:%S} , {mhz:13.1f}   ,    41.5   , {percent:10}   , {power_w:12.1f}   ,\n"
        for time, mhz, percent, power_w in polls
    )


def format_hwinfo(polls):
    """An integrated GPU first, then the discrete one."""
    names = ("GPU Clock [MHz]", "GPU D3D Usage [%]", "GPU Temperature [°C]", "GPU Power [W]", "GPU Clock [MHz]")
    names += ("GPU Effective Clock [MHz]", "GPU Core Load [%]")
    header = "Date,Time," + "".join(f'"{name}",' for name in names) + "\n"
    devices = ",," + '"iGPU [#0]: Synthetic Graphics: ",' * 2 + '"dGPU [#1]: NVIDIA Synthetic 9000: ",' * 5 + "\n"
    rows = "".join(
        f"{time.day}.{time.month}.{time.year},{time.hour}:{time.minute}:{time.second}.{time.microsecond // 1000:03},"
        f"300.0,1.5,41.5,{power_w:.3f},{mhz:.1f},77.7,{percent:.1f},\n"
        for time, mhz, percent, power_w in polls
    )
    return header + rows + header + devices


def format_pynvml_csv(polls):
    return "step_ms,wall_time,gpu_util,mem_clock_mhz,sm_clock_mhz,power_mw\n" + "".join(
        f"{7 + index % 3},{poll.unix_s:.4f},{poll.utilisation_pct},2619,{poll.mhz},{1000 * poll.power_w:.0f}\n"
        for index, poll in enumerate(polls)
    )


def format_mangohud(polls):
    header = "os,cpu,gpu,ram,kernel,driver\nLinux,Synthetic CPU,Synthetic 9000,16000000,6.1.0,580\n"
    header += "fps,frametime,cpu_load,gpu_load,gpu_temp,gpu_core_clock,gpu_mem_clock,gpu_power,elapsed\n"
    return header + "".join(
        f"60,16.7,9,{poll.utilisation_pct},40,{poll.mhz},2619,{poll.power_w:.0f},{1e9 * poll.elapsed_s:.0f}\n"
        for poll in polls
    )


def format_frameview(polls):
    header = "Application,GPU,TimeInSeconds,MsBetweenPresents,GPU0Clk(MHz),GPU0Util(%),CPUClk(MHz),NV Pwr(W) (API)\n"
    return header + "".join(
        f"demo.exe,Synthetic 9000,{poll.elapsed_s:.4f},16.7,{poll.mhz},{poll.utilisation_pct},4000,{poll.power_w}\n"
        for poll in polls
    )


def format_wandb(polls):
    header = "system.cpu,system.gpu.0.gpu,system.gpu.0.powerPercent,system.gpu.0.smClock,_runtime\n"
    return header + "".join(f"9,{poll.utilisation_pct},50,{poll.mhz},{poll.elapsed_s:.3f}\n" for poll in polls)


def format_afterburner(polls):
    units = {"GPU usage": "%", "CPU clock": "MHz", "Core clock": "MHz", "Power": "%", "Power limit": ""}
    lines = [(0, START, "Hardware monitoring log v1.5"), (1, START, "Synthetic 9000")]
    lines.append((2, START, ",".join(f"{name:20}" for name in units)))
    lines += [(3, START, f"{name:20},{unit:20},0.000,100.000,10,,,") for name, unit in units.items()]
    lines += [(80, time, f"{percent:<20.3f},4000.000,{mhz:<20.3f},55.000,0.000 ") for time, mhz, percent, _ in polls]
    return "".join(f"{record_type:02}, {time:%d-%m-%Y %H:%M:%S}, {text}\n" for record_type, time, text in lines)


def format_tegrastats(polls):
    return "".join(
        f"{time:%m-%d-%Y %H:%M:%S} RAM 900/7620MB (lfb 2x4MB) CPU [1%@729,off] GR3D_FREQ {percent}%@[{mhz}] "
        f"cpu@39C gpu@40.5C VDD_GPU_SOC {100 * power_w:.0f}mW/5000mW\n"
        for time, mhz, percent, power_w in polls
    )


def format_smi_query(polls):
    return "".join(
        f"\n==============NVSMI LOG==============\n\nTimestamp : {time:%a %b %e %H:%M:%S %Y}\nAttached GPUs : 1\n"
        f"GPU 00000000:3B:00.0\n    Utilization\n        Gpu : {percent} %\n    Clocks\n        SM : {mhz} MHz\n"
        "    Applications Clocks\n        SM : 1230 MHz\n    Max Clocks\n        SM : 2100 MHz\n"
        for time, mhz, percent, _ in polls
    )


def format_dcgm_through_ts(polls):
    lines = [(START, "#Entity  100   203"), (START, "ID")]
    lines += [(time, f"GPU 0    {mhz:<5} {percent}") for time, mhz, percent, _ in polls]
    return "".join(f"{time:%b %d %H:%M:%S} {text}\n" for time, text in lines)


TABLE_FORMATTERS = {
    "nvidia-smi CSV": format_smi,
    "nvidia-smi dmon": format_dmon,
    "dcgmi dmon": format_dcgm,
    "GPU-Z": format_gpuz,
    "HWiNFO": format_hwinfo,
    "CSV": format_pynvml_csv,
    "MangoHud": format_mangohud,
    "FrameView": format_frameview,
    "Weights & Biases": format_wandb,
    "MSI Afterburner": format_afterburner,
}
FORMATTERS = {
    **TABLE_FORMATTERS,
    "tegrastats": format_tegrastats,
    "nvidia-smi -q": format_smi_query,
    "dcgmi dmon, through ts": format_dcgm_through_ts,
}


def is_consistent(metric, true_value):
    if metric.status == "measured":
        return metric.low <= true_value <= metric.high
    return {"upper_bound": metric.value >= true_value, "lower_bound": metric.value <= true_value}[metric.status]
