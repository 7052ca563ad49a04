"""The thresholds that readings are compared with, each with its reason.

What a workload "reads" or "draws" was measured on an H200, unless its section says otherwise. The other reasons are
judgement, or come from bug reports and vendors' documents: gputop has not run on a desktop, a small or sick card, a
machine with several GPUs, or real Windows.
"""

from gputop.units import GIB, MIB

# --- Keeping a verdict steady

TICK_JITTER = 0.05  # of an interval: ticks are never exactly that far apart
WINDOW_S = 4.0  # several steps of a typical job, yet a change shows within a few seconds
SHORT_WINDOW_S = 2.0  # halfway through a change the window's mean fits neither side, so its end must agree
DWELL_S = 3.0  # a new verdict must hold this long before it replaces the old one
WARM_UP_S = 6.0  # in a workload's first seconds, a jump in utilization is the work getting going, not a burst
WARM_UP_JUMP_PCT = 25.0  # above every earlier reading, which is more than a steady job's noise
POINT_SAMPLES = 3  # an estimate rests on point samples, so it needs this many ticks
POINT_SAMPLES_S = 30.0  # but it looks no further back for them than this
CYCLE_MEMORY_S = 75.0  # a job that stops twice within this time is judged over whole cycles
CYCLE_HIGH_PCT = 55.0  # a job works above this and rests below the next,
CYCLE_LOW_PCT = 35.0  # which is far enough from it that noise makes no cycle
MARGIN_PCT = 5.0  # the hysteresis of a threshold, which favours the current verdict

# --- Nothing runs

STILL_PCT = 1.0  # making a context or driving a still display stays below this
STAYS_STILL_PCT = 3.0  # takes its place while the GPU is idle or holding
KERNELS_SEEN_PCT = 0.1  # of the time, by the counters: a resting context reads 0.01, and a tiny policy's steps 0.2
STEADY_SHARE = 0.6  # of the time: kernels that are seen on fewer ticks are a job's set-up, or a server's heartbeat
BLIP_PCT = 5.0  # a job's set-up or tail; but on two ticks in a row it is light work (a tiny model reads 8)
STARTED_PCT = 10.0  # a reading this high on a still GPU is work, not a blip
DESKTOP_PCT = 15.0  # at the highest clock, scrolling and video keep a compositor below this
NEVER_DONE_PCT = 80.0  # a card at rest raises its clock before it is this busy
DESKTOP_SHARE = 0.5  # of the card's memory: compositors and browsers hold this much, on small cards too
DESKTOP_BYTES = 5 * GIB  # but no more than this on a large one
UNSEEN_BYTES = 2 * GIB  # what an unlisted desktop or the driver's reserve may account for
JOB_BYTES = GIB  # a window that also computes stays below this
HELD_BYTES = 256 * MIB  # less than any CUDA context (518 MiB on an H200), more than the driver's own use
UNOWNED_SHARE = 0.04  # of the memory: some platforms keep this much that no process owns,
UNOWNED_BYTES = 512 * MIB  # but less than a context on an H200
HELPER_BYTES = 64 * MIB  # a process with less has no work on the GPU; an MPS server is reported to hold 27 MiB
FREEING_S = 4.0  # a job's memory is freed, and its utilization fades, a little after it has left the driver's list
WORKED_S = 1.0  # busy time that tells a job from a context being set up
LIGHT_WORK_PCT = 25.0  # lighter work counts as this much towards WORKED_S, or a server's pauses would read `holding`
PAUSE_S = 60.0  # a checkpoint or an evaluation's set-up; after this the memory counts as just held
VIDEO_PCT = 5.0  # encoder or decoder work, which utilization doesn't count
VIDEO_BOUND_PCT = 80.0  # a transcoder's kernels wait for its video engine, not for the host

# --- Something runs. The counters are taken as shares of the busy time.

WAITING_PCT = 70.0  # healthy training reads 99, starved training 25
TINY_KERNEL_SM_PCT = 20.0  # launch-bound jobs read under 10, a starved large one 90
COPYING_MIN_PCT = 50.0  # below this the pauses matter more than the copies, unless the link shows otherwise
COPY_LINK_PCT = 9.0  # of the link's peak: pageable copies reach 12 (at 15% utilization), pinned 80, training under 1
COPY_BYTES_PER_S = GIB // 2  # launches alone cause up to 250 MiB/s
COPY_SM_PCT = 25.0  # transfers that hide behind this much computing are not the limit
COPY_KERNEL_PCT = 50.0  # with less of the busy time in kernels, most of it goes to copies
DRAM_PCT = 65.0  # a plain copy peaks at 88; mixed training reads 42
PIPE_PCT = 60.0  # cuBLAS reaches 76 (FP32) to 93 (tensor); mixed training reads 33
GEFORCE_TENSOR_PCT = 40.0  # with training's FP32 accumulation, their tensor pipes are reported to be full at 50
ISSUE_PCT = 80.0  # stands in for pipes that the profiler can't read; cuBLAS reaches 87 in FP32, and FP32 training 75
VISIBLE_WORK_PCT = 15.0  # with every unit that was read below this, one that was not read may be the limit
FEW_SMS_PCT = 65.0  # healthy training reads 91, half the SMs 50
FEW_WARPS_PCT = 10.0  # of an active SM; the fastest matrix kernels sit at 12 to 14
QUIET_UNIT_PCT = 30.0  # few warps are no fault while they keep some unit this busy

# --- Where a counter is missing, the memory controller or the power draw stands in for it. Checked only on an H200.

MEMORY_BUSY_PCT = 80.0  # the memory controller reads 100 in a copy and 54 in training
MEMORY_QUIET_PCT = 35.0  # matrix products read 6 to 22
MEMORY_SILENT_PCT = 3.0  # a few SMs can't keep it busier than this
LOW_CLOCK_SHARE = 0.5  # of the highest: below this, even a full GPU draws little
LOW_POWER_PCT = 33.0  # of the limit: one thread draws 18, half the SMs 28, all of them 38
SMALL_CARD_W = 451.0  # a power limit up to 450 W, with room for rounding
SMALL_CARD_LOW_POWER_PCT = 50.0  # a small card may take half its limit just to be awake
COPY_POWER_PCT = 60.0  # copies from the host draw 19, which is little more than being awake
FULL_POWER_PCT = 88.0  # matrix products draw 98

# --- Why it waits. Threads and workers are in percent of one core. Measured on an H100 and an H200, with 16 cores.

FIRST_LOOK_S = 2.0  # from the first look at the host to the second, which gives the first cause
LOOK_EVERY_S = 3.0  # a wrong first cause is soon replaced, as that takes two looks
STEADY_LOOK_EVERY_S = 9.0  # once two looks in a row have agreed; a look is the dearest part of a tick
HELD_LOOK_EVERY_S = 30.0  # for a job that only holds memory, as it may do for days
FRAMEWORK_RECHECK_S = 30.0  # for a process that had loaded none
MOST_PROCESSES_JUDGED = 4  # where more processes share a GPU, its pauses are nobody's in particular
FEEDING_CORES = 0.02  # a process that feeds a GPU uses more than this
SATURATED_PCT = 75.0  # a worker that is the limit reads 98, and 12 that only just keep up read 73
ONE_CORE_PCT = 125.0  # threads that take turns, or share Python's lock, overlap only a little
MOSTLY_ASLEEP_PCT = 50.0  # workers with slow storage read 26
STEP_WORK_PCT = 20.0  # a main thread that only launches the steps and waits for data reads 7 to 9
NEVER_RUNS_PCT = 0.5  # a main thread below this launches nothing, so another thread feeds the GPU
QUEUED_PCT = 30.0  # of the time awake: 8 workers on 2 cores read 70
THROTTLED_PCT = 50.0  # of the quota's periods; a job that fits its quota still runs out in a few
FREE_CORE = 0.5  # with less than this free, another worker would only take time from the others
OWN_USE_SHARE = 0.8  # of its cores: a job that uses this much has them to itself
COMPILING_PCT = 30.0  # a main thread that prepares each kernel's source takes about as long as the compiler
POOL_SHARE = 0.3  # of the busiest thread: those of a pool are given like parts of the work
LEAST_POOL = 4  # a main thread, a backward thread and a helper are no pool
THREADS_PER_CORE = 2  # two ranks that each start a thread for every core come to this
LEAST_SIMULATORS = 3  # of two that are stepped at once, the slower is often alone
MOMENTS_KEPT = 48  # those of eight ticks
LEAST_MOMENTS = 12  # those of two ticks, as one tick's may all fall within one step
IN_TURN_SHARE = 0.7  # of the moments have one child at work; for children that work independently it is under half
TOGETHER_SHARE = 0.1  # may have three or more, as the children are not all read at the same instant
ONE_AT_A_TIME_PCT = 105.0  # threads or children that run one at a time fill one core between them at most
LAUNCH_BOUND_SM_PCT = 35.0  # of the time in kernels: a tiny transformer reads 6, and decoding at batch 1 reads 20
LARGE_KERNEL_SM_PCT = 50.0  # starved training reads 85 to 90
LAUNCHING_PCT = 4.0  # a core that does nothing but launch keeps the GPU this busy (a tiny model reads 4.6 to 13),
HARDLY_LAUNCHING_PCT = 3.0  # so below this its time goes to something else
LEAST_POWER_SAMPLES = 8  # fewer may all fall within one burst, and look flat
FLAT_RATIO = 1.15  # of the highest power sample to the lowest: launch-bound jobs read 1.02 and 1.07
BURST_RATIO = 1.4  # a job that copies its gradients out at each step reads 5.4
STILL_POWER_SHARE = 0.25  # of the way from the lowest sample to the highest
NO_STILL_MOMENT_PCT = 90.0  # above this utilization, a dip in power is a lighter kernel
PAUSED_PCT = 15.0  # a job that stops for this share of each cycle is waiting, however well it works in between
SHORTEST_PAUSE_S = 1.0  # a shorter one can't be timed with a reading every second
LONG_CYCLE_S = 10.0  # longer than the time between two looks, so that a look sees only a part of the cycle
CHECKPOINT_BYTES_PER_S = 10 * MIB  # logs stay far below this, and a checkpoint every 20 steps read 330 MiB
FP32_PCT = 30.0  # of the time in kernels: a transformer reads 61 in FP32, and 3 in BF16
TENSOR_UNUSED_PCT = 10.0  # it reads 3.5 in FP32, and 33 in BF16
FP64_PCT = 10.0  # of the time in kernels: training in FP32 or BF16 reads 0, and a product of FP64 matrices 97
EXPLAINING_SHARE = 1 / 3  # a cause explains a verdict if it held for this much of its time, whose start never has one

# --- An inference server. What llama.cpp reads is from an H100, with a model of 3.3 billion parameters.

SERVER_DWELL_S = 4.0  # longer than the time between two of its answers
ALL_ON_GPU_PCT = 99.0  # even one layer of 80 on the CPU takes much of the time
STARVED_PCT = 25.0
SPLIT_MODEL_PCT = 5.0  # llama.cpp reads 1 to 2 with half of its layers on the CPU, and 35 to 88 with none there
ALL_LAYERS = 99  # people write `-ngl 99` to put every layer on the GPU
TWO_CORES_PCT = 150.0  # beside a starved GPU: more than the one thread that feeds it
SEVERAL_CORES_PCT = 300.0  # beside a busier one, where the threads that stream many answers add to that one
FEW_REQUESTS = 4  # llama.cpp makes 229 tokens a second for one client, and 1,024 for 16
FEW_REQUESTS_S = 15.0  # for so long no answer of the server may have shown more
QUEUE_SHARE = 0.1  # of the running requests: fewer may only be waiting for the next step
FULL_KV_CACHE_PCT = 90.0  # a request waits as soon as its own prompt doesn't fit
LITTLE_KV_CACHE_PCT = 80.0  # more requests at once would soon fill it
LITTLE_FREE_SHARE = 0.05  # of the memory, or
LITTLE_FREE_BYTES = 3 * GIB // 2  # a little more than the 1 GiB that llama.cpp leaves when it fits a model in
LONGEST_PROMPT_S = 300.0  # a server may count no token while it reads a very long prompt

# --- Warnings

WARNING_LINGER_S = 5.0  # throttling comes and goes between ticks
LATE_READER_S = 60.0  # a reader that comes late by less is like a long interval; after more, the past is no evidence
WARM_C = 70.0  # no card at rest should be slowed by heat below this, whatever its driver says
CRAWLING_CLOCK_SHARE = 1 / 3  # of the highest: reports give 37% for a capped small card, 7 to 25% for a stuck clock
STUCK_CLOCK_S = 5.0  # a clock rises within a second or two of a load's start
LINK_LOAD_PCT = 20.0  # a job that is this busy has its link at full speed, even if that link starves it
WORKING_MEMORY_CLOCK_SHARE = 0.7  # of the highest: in the states that slow the link, it is at half or less
SLOW_LINK_S = 8.0  # a link speeds up as a load starts, and is read only every 5 s
LOW_LIMIT_SHARE = 0.6  # of the default: people who save power on purpose are taken to keep more
XID_WARNING_S = 600.0  # an Xid has no end, so it stands for long enough to be seen and scraped
HUNG_S = 60.0  # longer than any collective or kernel of a healthy job
HUNG_TICKS = 3  # with a long interval, one or two readings prove nothing
HUNG_UTIL_PCT = 90.0  # a kernel that spins never leaves the GPU
HUNG_POWER_SWING = 0.08  # a spinning GPU drifts by 1% as it warms; the steps of a real job swing more
HUNG_UNIT_PCT = 2.0  # tensor, DRAM or memory controller; an FP32 matrix product still reads 5
HUNG_POWER_PCT = 60.0  # of the limit: kernels that spin draw 18 to 41, and real arithmetic draws more
HUNG_PIPE_PCT = 20.0  # of the integer pipe, a spinning warp on each SM reads 5; many more pass for work
HUNG_ISSUE_PCT = 50.0  # stands in for the pipes that the profiler can't read
HUNG_BYTES_PER_S = 100 * MIB  # polling a peer's flag may move a little
OUTLIER_WINDOW_S = 10.0  # several steps, since within one the ranks may be at different points
OUTLIER_CLOCK_SHARE = 0.85  # equal cards under one load are expected to stay within 10%
OUTLIER_PCT = 20.0  # healthy ranks are expected to differ by a few points
STRAY_SHARE = 0.25  # of the most that a job holds on one GPU: less than this is a stray context,
STRAY_BYTES = 0.9 * JOB_BYTES  # if it is less than this too

# --- Memory that runs out

NEAR_FULL_SHARE = 0.02  # of the memory is free; by default, a server's pool leaves 5 to 10%
STAYS_NEAR_FULL_SHARE = 0.03  # takes its place while the warning stands, so that it doesn't flicker
CARVE_OUT_BYTES = GIB  # so little is set aside for an integrated GPU, which fills it and goes on in system RAM
SPILLING_FREE_SHARE = 0.1  # Windows may start to move memory out before a card is quite full
SPILLED_BYTES = 512 * MIB  # a desktop may keep a few hundred MiB of staging buffers in RAM
LEAK_BYTES = 128 * MIB  # less growth than this is a kernel being loaded, or a workspace
LEAK_SHARE_OF_FREE = 0.02  # growth is forecast over at most 50 times the time in which it was seen
LEAK_PARTS = 4  # it must have grown in each of so many parts of that time,
LEAK_UNEVENNESS = 1.6  # and in none of them more than this many times as fast as in another
LEAK_S = 60.0  # an allocator's first steps are over sooner
LEAK_SHARE_OF_TIME_LEFT = 0.2  # where there is time, it is watched for this much of that, since a warm-up ends,
PATIENT_LEAK_S = 600.0  # but for no longer than this
URGENT_LEAK_S = 30.0  # is enough where as much again would fill the memory
LEAK_WORK_SHARE = 0.25  # of the time: memory that grows while the GPU works less than this is a model being loaded,
LOADING_S = 600.0  # unless it goes on for this long
LEAK_PATIENCE_S = 30.0  # a leak that rests for this long is over,
LEAK_PATIENCE_STAIRS = 2.5  # or for this many of its stairs
FALSE_ALARM_FACTOR = 1.5  # after growth that was given back, the next must last this many times as long

# --- A job that has stalled

STALL_S = 90.0  # longer than most checkpoints
STALL_PAUSES = 4  # and this many times the job's own longest pause
STEADY_WORK_S = 30.0  # a job that has worked for less has shown no habit to fall out of
STEADY_WORK_SHARE = 0.6  # of its time so far; a notebook works for less of it than it waits
SET_UP_S = 10.0  # of work: making a context and moving a model to the GPU take less
TRAINING_STEPS = 200  # a longer progress bar is taken for training; a web app makes an image in some tens of steps
HOST_WORK_PCT = 25.0  # of a core: an evaluation on the CPU takes more, and a job's loggers and watchdogs far less
LONGEST_HOST_WORK_S = 3600.0  # a wait at a barrier spins on a core too, and must not hide for good
HOST_WORK_WINDOW_S = 20.0  # so that one busy tick, as for a logger's upload, is no work
LOOK_AT_WORKERS_AFTER_S = 45.0  # of idleness, which leaves time for two looks before a stall is told
LOOK_AT_WORKERS_EVERY_S = 20.0  # seldom, since an idle job may be looked at for days
