"""One row for each thing that gputop measures. The screen and the manual list them in this order."""

from gputop.catalog.columns import (
    BYTES,
    BYTES_PER_SECOND,
    CELSIUS,
    CODES,
    COUNT,
    JOULES,
    MEGAHERTZ,
    PERCENT,
    SECONDS,
    WATTS,
    YES_OR_NO,
    Reading,
    by_path,
)

# fmt: off
GPU_READINGS = by_path(
    # Work
    Reading("util_pct", "Util", PERCENT, "Share of the time in which anything ran. One thread reads 100%.",
            metric="utilization_ratio", graphed=True, in_doctor="utilization", in_nvidia_smi=("utilization.gpu",)),
    Reading("activity.sm_pct", "SMs", PERCENT, "Share of the SMs that had work: how full the GPU really is.",
            metric="sm_active_ratio", graphed=True, column="SMs", in_doctor="counters"),
    Reading("activity.occupancy_pct", "Warps", PERCENT,
            "Occupancy: resident warps, of the most possible. Low can be fine.",
            metric="sm_occupancy_ratio", graphed=True, column="OCCUPANCY"),
    Reading("activity.tensor_pct", "Tensor", PERCENT, "How busy the tensor cores were.",
            metric="tensor_active_ratio", graphed=True),
    Reading("activity.fp32_pct", "FP32", PERCENT, "How busy the FP32 pipes were.",
            metric="fp32_active_ratio", graphed=True),
    Reading("activity.fp16_pct", "FP16", PERCENT, "How busy the FP16 pipes were, apart from the tensor cores.",
            metric="fp16_active_ratio", graphed=True),
    Reading("activity.fp64_pct", "FP64", PERCENT, "How busy the FP64 pipes were, apart from the tensor cores.",
            metric="fp64_active_ratio", graphed=True),
    Reading("activity.integer_pct", "Integer", PERCENT, "How busy the integer pipes were.",
            metric="integer_active_ratio", graphed=True),
    Reading("activity.dram_pct", "DRAM", PERCENT, "Memory bandwidth in use, as a share of its peak.",
            metric="dram_active_ratio", graphed=True),
    Reading("activity.kernel_pct", "Kernels", PERCENT, "Share of the time in which a kernel ran: Util without copies."),
    Reading("activity.window_s", "Window", SECONDS, "The length of time that the hardware counters covered."),
    Reading("memory_controller_pct", "Mem I/O", PERCENT,
            "Share of the time in which memory was accessed. A point sample.",
            metric="memory_controller_ratio", graphed=True, in_nvidia_smi=("utilization.memory",)),

    # Memory
    Reading("memory.used_bytes", "Memory", BYTES, "Memory in use, without the driver's reserve, as in nvidia-smi.",
            metric="memory_used_bytes", graphed=True, share_of="memory.total_bytes", in_doctor="memory"),
    Reading("memory.unattributed_bytes", "Unattributed", BYTES,
            "Memory in use by no listed process: other containers', or managed memory."),
    Reading("memory.reserved_bytes", "Reserved", BYTES, "Memory that the driver keeps for itself.",
            metric="memory_reserved_bytes"),
    Reading("memory.free_bytes", "Free", BYTES, "Memory that can still be allocated.",
            metric="memory_free_bytes"),
    Reading("memory.total_bytes", "Total", BYTES, "All of the GPU's memory.",
            metric="memory_total_bytes", bounds=(1, 2**48)),
    Reading("memory.shared_bytes", "In system RAM", BYTES, "System RAM that the GPU uses."),

    # Power and heat
    Reading("power.draw_w", "Power", WATTS, "Power draw. Reaching the limit is normal under full load.",
            metric="power_watts", graphed=True, share_of="power.limit_w", in_doctor="power"),
    Reading("power.limit_w", "Power limit", WATTS, "The power limit that the driver enforces.",
            metric="power_limit_watts", bounds=(1, 5000), in_doctor="power limit"),
    Reading("power.energy_j", "Energy", JOULES, "The driver's running total of energy. Only `gputop run` reads it."),
    Reading("temperature.gpu_c", "Temp", CELSIUS, "Temperature of the chip.",
            metric="temperature_celsius", graphed=True, in_doctor="temperature", in_nvidia_smi=("temperature.gpu",)),
    Reading("temperature.memory_c", "Mem temp", CELSIUS, "Temperature of the memory.",
            metric="memory_temperature_celsius", graphed=True, in_doctor="memory temperature"),
    Reading("temperature.slowdown_c", "Slows down at", CELSIUS, "Temperature at which the chip slows itself down.",
            metric="slowdown_temperature_celsius"),

    # Clocks
    Reading("clocks.sm_mhz", "Clock", MEGAHERTZ, "Clock of the SMs.",
            metric="sm_clock_hertz", graphed=True, share_of="clocks.sm_max_mhz", in_doctor="clocks",
            in_nvidia_smi=("clocks.sm", "clocks.current.sm")),
    Reading("clocks.sm_max_mhz", "Max clock", MEGAHERTZ, "Highest clock of the SMs.",
            metric="sm_clock_max_hertz", bounds=(1, 50_000), in_nvidia_smi=("clocks.max.sm",)),
    Reading("clocks.memory_mhz", "Mem clock", MEGAHERTZ, "Clock of the memory.",
            metric="memory_clock_hertz", graphed=True, share_of="clocks.memory_max_mhz",
            in_nvidia_smi=("clocks.mem", "clocks.current.memory")),
    Reading("clocks.memory_max_mhz", "Max mem clock", MEGAHERTZ, "Highest clock of the memory.",
            bounds=(1, 50_000), in_nvidia_smi=("clocks.max.memory",)),
    Reading("clocks.limited_by", "Limited by", CODES, "What holds the clocks down.",
            in_doctor="throttling", in_nvidia_smi=("clocks_throttle_reasons.active", "clocks_event_reasons.active")),

    # The fan and the video engines
    Reading("fan_pct", "Fan", PERCENT, "Fan speed, as a share of its nominal maximum, which it may pass.",
            metric="fan_speed_ratio", graphed=True, bounds=(0, 200), in_doctor="fan", in_nvidia_smi=("fan.speed",)),
    Reading("encoder_pct", "Encoder", PERCENT, "Utilization of the video encoder.",
            metric="encoder_ratio", graphed=True, in_doctor="encoder", in_nvidia_smi=("utilization.encoder",)),
    Reading("decoder_pct", "Decoder", PERCENT, "Utilization of the video decoder.",
            metric="decoder_ratio", graphed=True, in_doctor="decoder", in_nvidia_smi=("utilization.decoder",)),

    # Links
    Reading("pcie.generation", "PCIe", COUNT, "The PCIe generation at which the link runs now.",
            bounds=(1, 12), in_doctor="PCIe link", in_nvidia_smi=("pcie.link.gen.current",)),
    Reading("pcie.width", "PCIe lanes", COUNT, "The number of PCIe lanes in use now.",
            bounds=(1, 32), in_nvidia_smi=("pcie.link.width.current",)),
    Reading("pcie.rx_bytes_per_s", "PCIe ↓", BYTES_PER_SECOND, "PCIe traffic to the GPU.",
            metric="pcie_receive_bytes_per_second", graphed=True, bounds=(0, 10**12), in_doctor="PCIe traffic"),
    Reading("pcie.tx_bytes_per_s", "PCIe ↑", BYTES_PER_SECOND, "PCIe traffic from the GPU.",
            metric="pcie_transmit_bytes_per_second", graphed=True, bounds=(0, 10**12)),
    Reading("nvlink.links", "NVLink", COUNT, "The number of NVLinks that the GPU has.",
            bounds=(0, 64), in_doctor="NVLink"),
    Reading("nvlink.links_up", "NVLinks up", COUNT, "The number of NVLinks that are up.",
            metric="nvlinks_up", bounds=(0, 64)),
    Reading("nvlink.rx_bytes_per_s", "NVLink ↓", BYTES_PER_SECOND, "NVLink traffic to the GPU, from other GPUs.",
            metric="nvlink_receive_bytes_per_second", graphed=True),
    Reading("nvlink.tx_bytes_per_s", "NVLink ↑", BYTES_PER_SECOND, "NVLink traffic from the GPU, to other GPUs.",
            metric="nvlink_transmit_bytes_per_second", graphed=True),

    # Memory errors
    Reading("ecc.enabled", "ECC", YES_OR_NO, "Whether the memory corrects errors.",
            in_doctor="ECC"),
    Reading("ecc.corrected_errors", "Corrected", COUNT, "Corrected ECC errors since the driver was loaded.",
            metric="ecc_corrected_errors_total"),
    Reading("ecc.uncorrected_errors", "Uncorrected", COUNT, "Uncorrected ECC errors since the driver was loaded.",
            metric="ecc_uncorrected_errors_total"),
)

# A MIG slice has the GPU's `memory` and `activity` readings too.
SLICE_READINGS = by_path(
    Reading("sm_count", "SM count", COUNT, "The number of SMs in the slice.", bounds=(1, 10_000)),
)

PROCESS_READINGS = by_path(
    Reading("util_pct", "GPU", PERCENT, "The driver's estimate of a process's share, over several seconds.",
            graphed=True, column="GPU%", in_doctor="utilization by process"),
    Reading("memory_bytes", "GPU mem", BYTES, "GPU memory that a process holds.",
            graphed=True, in_doctor="memory by process", in_nvidia_smi=("used_memory", "used_gpu_memory")),
    Reading("shared_memory_bytes", "Shared", BYTES, "System RAM that the GPU uses for a process."),
    # Its scale follows the data, since a process can use many cores.
    Reading("cpu_pct", "CPU", PERCENT._replace(full_scale=None),
            "100% is one core. CUDA spins while it waits, so 100% proves nothing.",
            graphed=True, bounds=(0, 1e6), column="CPU%"),
    Reading("host_memory_bytes", "RAM", BYTES, "System RAM that a process holds (its resident set).",
            graphed=True),
    Reading("run_time_s", "Time", SECONDS, "How long ago a process started."),
    Reading("idle_s", "Idle", SECONDS, "How long a process has held memory without working."),
)
# fmt: on
